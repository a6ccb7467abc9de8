"""JSON as JavaScript writes it, and BIPF."""
