"""Connections to opened hosts, which end at the broker so that it can judge each request."""
