"""The simulator: runs the protocols in virtual time over a model network."""
