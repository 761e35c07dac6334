"""Running an agent's Python in a session, with tools that the application provides."""
