"""The ways to show or export a log."""
