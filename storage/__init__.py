"""Identities, feed formats, the SQLite store and archives."""
