"""Connections: who may connect, whom to dial and when, and over which transports."""
