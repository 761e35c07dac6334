"""Running a whole agent as one granted command: `execbroker agent`."""
