"""Topic routers: floodsub, gossipsub and episub. No I/O and no clock."""
