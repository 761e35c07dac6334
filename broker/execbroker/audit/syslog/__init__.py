"""Forwarding a running session's log: to syslog, and as OCSF events to syslog or a file."""
