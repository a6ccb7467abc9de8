"""What episub and its membership protocol say to a peer: `frames`, and their `codec`."""
