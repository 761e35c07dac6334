"""The drop-in shell, which lets an unmodified agent use a session's sandbox."""
