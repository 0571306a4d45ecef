"""The diff and the encoder of graph=audit, which publishes each tensor's digest and none of its bits."""

import numpy as np

from refit.pipeline.contracts.publishing import BatchedDiffer, Encoder
from refit.pipeline.history.entry import DIGESTS
from refit.pipeline.memory.bits import UNSIGNED
from refit.pipeline.memory.chunk import Chunk, Delta, Record


class NoDiff(BatchedDiffer):
    """Reads nothing, and keeps no base. As in a whole version, every element counts as changed."""

    def __call__(self, chunk: Chunk) -> Delta:
        nothing = np.empty(0, UNSIGNED[chunk.content.itemsize])
        return Delta(chunk.size, nothing, np.empty(0, np.uint32), changed=chunk.size)


class DigestsEncode(Encoder):
    """Every record is empty, so a version is only its manifest. It can be checked against, and cannot be installed."""

    name = DIGESTS

    def __call__(self, delta: Delta) -> Record:
        return Record(b"")
