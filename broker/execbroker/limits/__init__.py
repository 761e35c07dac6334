"""The memory and the processes that one session may use."""
