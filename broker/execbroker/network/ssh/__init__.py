"""ssh with the user's key, and git's fetches and pushes through it."""
