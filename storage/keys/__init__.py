"""Identities, ids, signatures and private boxes."""
