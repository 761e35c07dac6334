"""Combining the administrator's, the user's and the project's rules."""
