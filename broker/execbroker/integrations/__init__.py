"""Adapters for agents. Each needs its own extra, so this package imports none of them."""
