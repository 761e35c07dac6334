"""Reading the store as commands, turns and undos, and showing what they changed."""
