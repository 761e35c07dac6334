"""The command line's own streams and terminal."""
