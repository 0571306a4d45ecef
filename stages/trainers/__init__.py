"""Adapters that publish from training frameworks."""
