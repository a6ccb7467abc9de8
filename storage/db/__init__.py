"""The SQLite file: its schema, connections and transactions, and the one way to commit."""
