"""Launchers, which place ranks and report deaths, and the fleet that runs on them."""
