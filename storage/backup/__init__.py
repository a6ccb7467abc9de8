"""The backup file, and what a restore keeps of the store that it replaces."""
