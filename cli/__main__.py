"""`python -m ebt_node.cli` is the `ebt-node` command."""

from ebt_node.cli.main import main

if __name__ == "__main__":
    main()
