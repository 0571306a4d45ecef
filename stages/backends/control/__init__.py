"""The control plane: its client here, and what `refit serve` runs in `server`."""

from refit.stages.backends.control.client import Control, Status

__all__ = ["Control", "Status"]
