"""Ways to drive a node: from another process, and from code with no event loop."""
