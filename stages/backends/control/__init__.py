"""The control plane: its client here, and what `refit serve` runs in `server`."""

from refit.stages.backends.control.client import Control
from refit.stages.backends.control.heartbeat import Advert, Advertised, GeneratorStatus, Heartbeat, Lease, Status

__all__ = ["Advert", "Advertised", "Control", "GeneratorStatus", "Heartbeat", "Lease", "Status"]
