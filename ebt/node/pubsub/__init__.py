"""Live topics and swarms: drives the routers over SSB and libp2p connections."""
