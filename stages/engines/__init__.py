"""Targets that a subscriber writes into."""
