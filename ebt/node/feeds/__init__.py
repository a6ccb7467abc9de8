"""Publishing, reading and the fork guard. Every change to a feed is reported as an event."""
