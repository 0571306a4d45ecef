"""`refit bench`. It starts in command.py."""
