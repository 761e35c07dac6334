"""Choosing what to take back, checking all of it, and applying it."""
