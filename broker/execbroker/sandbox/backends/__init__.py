"""The ways to enforce a profile: bubblewrap, Landlock, a container, or none."""
