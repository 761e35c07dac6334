"""Logs as one self-contained web page."""
