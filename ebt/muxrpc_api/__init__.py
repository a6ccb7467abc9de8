"""The calls that ssb-server offers its owner, for scripts on ssb-client."""
