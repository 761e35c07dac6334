"""Recording what commands change in the workspace, and taking it back."""
