"""`refit demo`. It starts in command.py."""
