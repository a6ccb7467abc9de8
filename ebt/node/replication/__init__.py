"""Drives the EBT machine: from a peer's stream to the disk, and back out."""
