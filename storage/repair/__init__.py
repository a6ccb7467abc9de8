"""Checking a store, and taking damaged or unwanted records out of it."""
