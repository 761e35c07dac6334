"""Finding the protected paths of a workspace, and holding those that are missing."""
