"""execbroker decides what an agent may execute."""
