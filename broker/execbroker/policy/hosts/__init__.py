"""Judging a connection by the rules of one layer."""
