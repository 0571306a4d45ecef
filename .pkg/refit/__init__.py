"""Move policy weights from a trainer into inference engines, bit for bit."""
