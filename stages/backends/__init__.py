"""What several stages share: stores, the control plane, relays, NIXL, other tools' histories, and reading weights."""
