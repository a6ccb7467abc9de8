"""Replicates signed append-only logs and live topics between peers."""
