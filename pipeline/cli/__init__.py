"""The `refit` command: one module for each subcommand."""
