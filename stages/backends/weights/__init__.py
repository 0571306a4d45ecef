"""Reading modules, checkpoints and sharded tensors under their checkpoint names."""
