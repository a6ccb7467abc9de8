"""Blobs: those held, those wanted, and their exchange with each peer."""
