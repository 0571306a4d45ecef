"""The publishing nodes of one publisher's graph, and what follows from how they are wired."""

from typing import Any

import numpy as np

from refit.pipeline.contracts.publishing import BatchedDiffer, Differ, Encoder, Indexer
from refit.pipeline.errors import IntegrityError
from refit.pipeline.geometry.schema import listed
from refit.pipeline.graph.graph import Graph
from refit.pipeline.graph.session import Session
from refit.pipeline.history.draft import Draft, Receipt
from refit.pipeline.history.entry import DIGESTS, Entry
from refit.pipeline.memory.bits import to_host
from refit.pipeline.memory.chunk import Chunk, Delta, Op, Record, Sums


class PublishNodes:
    def __init__(self, graph: Graph, session: Session) -> None:
        self.stages, self._context = session.stages, session.context
        nodes = graph.bound(session.stages)
        self.takes_deltas = nodes["diff"].reads("base")
        self.keeps_base = self.stages["upload"].serves_base or any(node.reads("base") for node in nodes.values())
        self.diffs_on_device = isinstance(diff := self.stages["diff"], Differ) and diff.base == "device"
        self.backend = diff.backend if isinstance(diff, BatchedDiffer) else None  # None: chunks are filled one by one
        self.digests_only = self.stages["encode"].name == DIGESTS

        # A user's other branches see each version once, and not again in its snapshot.
        needed = {"upload", "diff", "encode"}
        for node in reversed(nodes.values()):
            if node.name in needed:
                needed |= {source for _, source in node.inputs}
        self.of_snapshots = {name: node for name, node in nodes.items() if name in needed}

        if not (self.digests_only or (_is_built_in(self.stages["diff"]) and _is_built_in(self.stages["encode"]))):
            check = RoundTrip(self.stages["diff"], self.stages["encode"])
            nodes = graph.add("round-trip", check).bound({**session.stages, "round-trip": check})
        self.of_versions = nodes

    def index(self, draft: Draft, receipts: list[Receipt], sums: Sums) -> Entry:
        """Commit a seed or a snapshot through the index stage.

        No branch runs for those. A port that a branch feeds gets None; if it cannot take that, the stage sits out.
        """
        node, given = self.of_versions["index"], {"draft": draft, "upload": receipts, "checksum": sums}
        if all(source in given or port.nullable for port, source in node.inputs):
            return node.stage(**{port.name: given.get(source) for port, source in node.inputs})
        return Indexer().bind(self._context)(receipts, sums, draft)


def _is_built_in(stage: Any) -> bool:
    """A subclass of a built-in stage is not."""
    return type(stage).__module__.startswith("refit.stages.")


class RoundTrip:
    """A node that does with each chunk what the base and the generators will do, and compares the result.

    A diff or an encoder that loses information would otherwise commit a version that no generator can install.
    """

    def __init__(self, diff: Any, encoder: Encoder) -> None:
        self._diff, self._encoder = diff, encoder

    def __call__(self, chunk: Chunk, base: Chunk | None, delta: Delta, record: Record) -> None:
        if not isinstance(delta, Delta) or not isinstance(record, Record):  # the runner says so
            return
        new, old = chunk.host_bits, to_host(base.bits) if base else None

        def decoded() -> Delta | None:
            if not record.nbytes:
                return None
            data = np.frombuffer(record.data, np.uint8).copy()
            return self._encoder.decode(data, chunk.size, new.itemsize, None if old is None else old.copy)

        for slot, stage, change in (("diff", self._diff, lambda: delta), ("encode", self._encoder, decoded)):
            try:
                wrong = np.flatnonzero(_applied(change(), old) != new)
            except (IntegrityError, ValueError, IndexError) as error:
                found = f"its output for {listed(map(repr, chunk.names))} cannot be applied: {error}"
            else:
                if not len(wrong):
                    continue
                pieces = np.unique(np.searchsorted(np.cumsum(chunk.sizes), wrong, "right"))
                names = listed(repr(name) for name in np.array(chunk.names, object)[pieces])
                found = f"{len(wrong):,} elements of {names} would not arrive as the trainer has them"
            raise IntegrityError(
                f"publish: the {slot} stage {type(stage).__name__} loses information: {found}. No version was made. "
                "A lossy method belongs in the capture stage, as in capture=topk."
            )


def _applied(delta: Delta | None, old: np.ndarray | None) -> np.ndarray:
    if old is None:
        if delta is None or delta.op is not Op.SET or delta.positions is not None:
            raise ValueError("a whole version must give the value of every element")
        return delta.values
    bits = old.copy()
    if delta is not None:
        delta.apply(bits)
    return bits
