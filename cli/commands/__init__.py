"""The commands, a module for each subject. `ebt_node.cli.main` lists them."""
