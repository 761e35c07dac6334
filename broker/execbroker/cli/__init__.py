"""The command line: thin callers of the library, one file a command."""
