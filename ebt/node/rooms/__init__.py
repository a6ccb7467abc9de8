"""Rooms: attending those of others, reaching peers through them, and being one."""
