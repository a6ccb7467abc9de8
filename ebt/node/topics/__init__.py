"""Live topics: drives the routers over SSB and libp2p connections."""
