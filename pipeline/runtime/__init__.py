"""Ranks, threads, processes, buffers and timings. Nothing here knows about weights."""
