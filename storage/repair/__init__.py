"""Finds damage in a store, and removes it."""
