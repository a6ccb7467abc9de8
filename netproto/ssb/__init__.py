"""Secure Scuttlebutt's transport: secret handshake, box stream and muxrpc over TCP."""
