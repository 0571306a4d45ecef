"""Hydra configuration, reached as pkg://refit.conf."""
