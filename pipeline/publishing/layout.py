"""What a publisher fixes at its first step: the layout, and how this rank's shards become its chunks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from refit.pipeline.contracts.context import Context
from refit.pipeline.errors import ConfigError, FormatError, IntegrityError, MissingError, WeightsError
from refit.pipeline.geometry.bands import Bands
from refit.pipeline.geometry.grid import Grid
from refit.pipeline.geometry.layout import Claim, Layout, combine, lay_out
from refit.pipeline.geometry.placement import Placement
from refit.pipeline.geometry.shard import Captured, Shard
from refit.pipeline.geometry.tiles import Box, box_of
from refit.pipeline.history.history import History
from refit.pipeline.history.manifest import check_limits
from refit.pipeline.memory.bits import Bits
from refit.pipeline.memory.chunker import Chunker, Job, flattened
from refit.pipeline.memory.fused.scanner import Scanner
from refit.pipeline.memory.fused.trial import wants_triton
from refit.pipeline.publishing.gather import Gather
from refit.pipeline.publishing.nodes import PublishNodes
from refit.pipeline.publishing.nonfinite import NonFiniteCheck
from refit.pipeline.publishing.replicas import ReplicaCheck, replicated_names
from refit.pipeline.runtime.spool import Spool

_GATHER_BYTES = 256 << 20

Start = Callable[[Sequence[Bits] | None, Spool], Iterator[Job]]  # begins to read, given the base's chunks for a delta


@dataclass(frozen=True, eq=False)
class PublishLayout:
    """The layout of all ranks' chunks, and what this rank needs to fill and check its own."""

    layout: Layout
    grid: Grid
    chunker: Chunker
    scanner: Scanner | None  # with the Triton back end
    gather: Gather | None  # if tensors must travel to be whole
    device: torch.device | None  # of chunks and of the base; None for numpy arrays on the host
    files_rank: int  # whose config and tokenizer are published
    replicated: frozenset[str]  # the tensors that several ranks hold a copy of
    nonfinite: NonFiniteCheck

    @classmethod
    def survey(
        cls, captured: Captured, context: Context, history: History, nodes: PublishNodes, streamed: bool
    ) -> "PublishLayout":
        """Every rank calls this together, with weights that are in place. If `streamed`, later ones will not be."""
        group, shards, boxes = context.group, flattened(captured), list[Box]()
        whole_tensors = nodes.stages["upload"].whole_tensors

        def claim() -> tuple[Claim, bool]:
            boxes.extend(map(box_of, shards))
            return Claim.of(boxes, captured.ties), bool(captured.files)

        def earlier() -> Sequence[str]:
            newest = history.newest()
            return history.version(newest).layout.schema.names if newest else ()

        def decide(ranks: list[tuple[Claim, bool]]) -> tuple[Layout, Placement, int]:
            schema, held = combine([claim for claim, _ in ranks], earlier)
            layout = lay_out(schema, held, context.chunk_bytes, whole_tensors)
            if layout.packed and not nodes.digests_only:
                layout = replace(layout, bands=_bands(layout, context, history, streamed))
            check_limits(layout, "publish: the model", WeightsError)
            files_rank = next((rank for rank, (_, files) in enumerate(ranks) if files), 0)
            return layout, held, files_rank

        layout, held, files_rank = group.agree("publish", claim, decide)
        grid = layout.grid(group.rank)
        gather, replicated = None, replicated_names(layout.schema, held)
        if replicated:  # every step checks this too, but only once it has uploaded
            check = ReplicaCheck(layout.schema, replicated)
            group.agree("publish", partial(check.hashes, shards), check.compare)
        if group.size > 1 and whole_tensors:
            gather = Gather(layout, held, boxes, group, min(_GATHER_BYTES, context.memory_bytes // 4))
            gather = gather if gather.needed else None
        home, device = _devices(shards, nodes)
        chunker, scanner = Chunker(layout.schema, grid, gather.boxes if gather else boxes, device), None
        if nodes.backend and wants_triton("diff.backend", nodes.backend, home):
            scanner = Scanner(chunker, grid, home, device, context.device_bytes, context.workers)
        return cls(
            layout,
            grid,
            chunker,
            scanner,
            gather,
            device,
            files_rank,
            replicated,
            NonFiniteCheck(layout.schema),
        )

    def jobs(self, captured: Captured) -> Start:
        """Checks what can be checked now. With a gather, every rank must call the result, or none."""
        gather = self.gather
        read = gather and gather.reader(flattened(captured))

        def start(base: Sequence[Bits] | None, spool: Spool) -> Iterator[Job]:
            own = Captured(gather(read)) if gather and read else captured
            return self.scanner.jobs(own, base, spool) if self.scanner else self.chunker.jobs(own)

        return start


def _devices(shards: Sequence[Shard], nodes: PublishNodes) -> tuple[torch.device, torch.device | None]:
    """Where the weights are; and where the chunks and the base are, or None if they are numpy arrays."""
    home = next((shard.tensor.device for shard in shards if not shard.tensor.is_cpu), torch.device("cpu"))
    if nodes.backend == "numba":
        if nodes.diffs_on_device and home.type != "cpu":
            raise ConfigError(f"diff.backend=numba reaches only host memory, and diff.base=device is on {home}.")
        return home, None
    in_torch = nodes.backend == "torch" if home.type == "cpu" else nodes.digests_only
    return home, home if nodes.diffs_on_device or in_torch else None


def _bands(layout: Layout, context: Context, history: History, streamed: bool) -> Bands | None:
    """Unless `layout.bands` says otherwise, a history in format 1 goes on in it: its readers may know no other."""
    settings, schema = context.band_settings, layout.schema
    count = settings.count(schema.total_bytes, layout.placement.ranks, layout.chunk_bytes, context.memory_bytes)
    if count > 1 and (settings.bands is not None or _may_use_format_2(history)):
        return settings.choose(schema, count, streamed)
    return None


def _may_use_format_2(history: History) -> bool:
    try:
        newest = history.newest()
        return newest is None or history.version(newest).layout.bands is not None
    except (MissingError, IntegrityError, FormatError):  # catching up reports it
        return False
