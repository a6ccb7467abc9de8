"""Episub, a broadcast tree over the views of `ebt_node.membership`: see `router.Episub`."""
