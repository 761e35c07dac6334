"""The network by host name: made-up addresses inside the sandbox, and a relay to real ones."""
