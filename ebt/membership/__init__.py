"""Who is connected to whom: episub's active and passive views. No I/O and no clock."""
