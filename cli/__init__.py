"""The `ebt-node` command."""
