"""From Hydra overrides to a configuration, and from that to publishers and subscribers."""
