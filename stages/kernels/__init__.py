"""Loops over raw bits: numba for host memory, torch for any device."""
