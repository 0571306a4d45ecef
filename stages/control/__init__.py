"""The control plane: its client here, and what `refit serve` runs in `server`."""

from refit.stages.control.client import Control
from refit.stages.control.lease import Lease
from refit.stages.control.records import Advert, GeneratorStatus, Source, Status
from refit.stages.control.worker import Worker

__all__ = ["Advert", "Control", "GeneratorStatus", "Lease", "Source", "Status", "Worker"]
