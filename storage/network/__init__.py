"""What the store remembers of other nodes: addresses, clocks, errors and invites."""
