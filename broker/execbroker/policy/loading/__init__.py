"""Reading rules files, and turning them into rules."""
