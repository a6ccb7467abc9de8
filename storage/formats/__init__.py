"""Feed formats: how a record is signed, checked and decoded."""
