"""The HTTP API of a running node."""
