"""Feed formats: how a record is recognised, signed, verified and decoded."""
