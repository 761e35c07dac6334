"""Reading a command line as its program would."""
