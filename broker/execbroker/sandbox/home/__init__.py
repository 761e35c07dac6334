"""How the home folder looks from a sandbox: credentials, settings, caches and installs."""
