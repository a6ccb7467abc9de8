"""Gossipsub 1.0, 1.1 and 1.2 in one router: see `router.Gossipsub`."""
