"""Looking after a store: checks, repairs, backups, space, archives and explanations."""
