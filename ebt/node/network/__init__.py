"""Whom a node is connected to: listening, dialling again, and the swarm."""
