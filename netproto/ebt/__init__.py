"""The frames of EBT replication, and their two encodings. No I/O."""
