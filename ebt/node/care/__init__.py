"""Looking after a store: checks, repairs, backups, space, and explanations."""
