"""The control plane: its client here, and what `refit serve` runs in `server`."""

from refit.stages.control.client import Control
from refit.stages.control.heartbeat import Heartbeat
from refit.stages.control.lease import Lease
from refit.stages.control.records import Advert, Advertised, GeneratorStatus, Status

__all__ = ["Advert", "Advertised", "Control", "GeneratorStatus", "Heartbeat", "Lease", "Status"]
