"""What SSB clients expect of a pub, as services of a running node."""
