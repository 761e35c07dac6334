"""The undo store on disk: journals, saved contents, and the room that they take."""
