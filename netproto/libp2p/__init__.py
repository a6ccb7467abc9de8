"""The libp2p wire: TCP, multistream-select, Noise, yamux, identify, ping and pubsub RPCs."""
