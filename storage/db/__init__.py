"""The SQLite store: its schema, its queries, and the one way to commit to it."""
