"""What a node holds: the one way to the disk, signing, reading, and what is wanted."""
