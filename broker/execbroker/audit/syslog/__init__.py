"""Forwarding a log's records to syslog."""
