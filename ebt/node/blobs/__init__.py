"""Fetches and serves the blobs that messages name."""
