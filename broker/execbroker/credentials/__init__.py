"""What stays in the broker: real tokens, and the key with which it ends TLS."""
