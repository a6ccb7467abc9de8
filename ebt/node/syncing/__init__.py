"""Replication over connections: from a peer's stream to the disk, and back out."""
