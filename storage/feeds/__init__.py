"""The feeds in the store: reading, appending, deleting, and what is derived from them."""
