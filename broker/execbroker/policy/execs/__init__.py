"""Judging an exec by the rules of one layer."""
