"""Python's end of the keeper: the places where commands run, and their jobs."""
