"""The frames that pass between the broker and its native programs."""
