"""The names that Refit finds through the `refit.configs` entry point."""
