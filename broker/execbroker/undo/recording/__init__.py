"""What a live session writes to the store."""
