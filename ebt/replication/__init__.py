"""Epidemic broadcast trees: which peer sends which feed to whom. No I/O and no clock."""
