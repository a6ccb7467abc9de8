"""Gives out invites, and redeems them."""
