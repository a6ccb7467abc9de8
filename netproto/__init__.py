"""Wire messages, their codecs and the transports that carry them."""
