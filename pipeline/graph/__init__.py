"""Wiring stages into a graph, and running it."""
