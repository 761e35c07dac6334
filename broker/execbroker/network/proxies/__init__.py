"""A company's proxy: the way through it, and what clients get that were told to use it."""
