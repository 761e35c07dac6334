"""Running a command elsewhere while a wrapper stands in for it."""
