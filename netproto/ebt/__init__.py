"""The frames of EBT replication, and their encodings. No I/O."""
