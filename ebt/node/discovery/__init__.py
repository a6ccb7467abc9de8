"""Finds peers that the owner did not name: on the local network, and in `pub` messages."""
