"""A node's settings: what they are, where they come from, and how closed they make it."""
