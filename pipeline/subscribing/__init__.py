"""The generator's side."""
