"""From a request to a recorded ruling. Nothing here starts a command."""
