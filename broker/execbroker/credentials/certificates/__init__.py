"""The broker's certificate authority, and which authorities it and its sandboxes trust."""
