"""The encoder of graph=audit, which publishes each tensor's digest and none of its bits."""

from refit.pipeline.history.format import DIGESTS
from refit.pipeline.memory.chunk import Delta, Record
from refit.stages.encode.planes import Encoder


class DigestsEncode(Encoder):
    """Every record is empty, so a version is only its manifest. It can be checked against, and cannot be installed."""

    name = DIGESTS

    def __call__(self, delta: Delta) -> Record:
        return Record(b"")
