"""Where the tensors of one version land in a model, worked out from the geometry of the loader's copies."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import NamedTuple

import torch

from refit.pipeline.errors import WeightsError
from refit.pipeline.geometry.tensors import DTYPES, Scatter, Schema, Shard, listed
from refit.stages.backends.weights.modules import tower_of
from refit.stages.engines.loader.copies import (
    Box,
    Copy,
    Kind,
    widens,
)
from refit.stages.engines.loader.host import Host
from refit.stages.engines.loader.trace import Trace, trace

_CALIBRATED = re.compile(r"\.(q|k|v|kv|prob|input|input_global|output)_(scale|zero_point)$")
_SCALE = re.compile(r"(.+?)(\.weight_scale|\.weight_scale_inv|_scale_inv|\.scales|_scales)")


class Piece(NamedTuple):
    """A box of a tensor, as the loader sees it, and the memory that holds it."""

    name: str
    box: Box
    tensor: torch.Tensor
    scatter: Scatter | None = None


@dataclass
class Landing:
    """Shapes and boxes are the loader's. They differ from the version's only for the tensors in `transposed`."""

    kinds: dict[str, Kind]  # all that the loader may be given
    published: set[str]  # the names among those that the version has
    trace: Trace
    transposed: set[str] = field(default_factory=set)
    tied: dict[str, str] = field(default_factory=dict)  # a name that the loader skips -> the one with its memory
    lacking: list[str] = field(default_factory=list)  # the model's tensors that a complete version would have too

    @cached_property
    def copies_of(self) -> dict[str, list[Copy]]:
        return grouped(self.trace.copies, lambda copy: copy.name)

    @cached_property
    def copies_into(self) -> dict[str, list[Copy]]:
        return grouped(self.trace.copies, lambda copy: copy.owner)

    @cached_property
    def boxes(self) -> dict[str, list[Box]]:
        """The parts of each tensor that this rank's loader reads."""
        if self.trace.failure:
            return {name: [Box.around(kind.shape)] for name, kind in self.kinds.items()}
        found = {name: {copy.box for copy in copies} for name, copies in self.copies_of.items()}
        for name, box in {read for _, computed in self.trace.computed for read in computed.reads}:
            found[name] = {box} if found.get(name, {box}) == {box} else {Box.around(self.kinds[name].shape)}
        return {name: sorted(boxes) for name, boxes in found.items()}

    def shards(self, pieces: Iterable[Piece]) -> list[Shard]:
        """Boxes of memory, as the version sees them. An empty box names each tensor that it lacks."""
        shards = [Shard(p.name, p.tensor, self.kinds[p.name].shape, p.box.offset, scatter=p.scatter) for p in pieces]
        shards += [
            shard._replace(name=head) for head, name in self.tied.items() for shard in shards if shard.name == name
        ]
        for name in self.lacking:
            kind = self.kinds[name]
            empty = (0,) * len(kind.shape)
            shards.append(Shard(name, torch.zeros(empty, dtype=kind.dtype), kind.shape, empty))
        return [_transpose(shard) if shard.name in self.transposed else shard for shard in shards]


def grouped(copies: Iterable[Copy], key: Callable[[Copy], str]) -> dict[str, list[Copy]]:
    groups: dict[str, list[Copy]] = {}
    for copy in copies:
        groups.setdefault(key(copy), []).append(copy)
    return groups


def land(
    host: Host, schema: Schema, saved: Mapping[str, Kind], saved_trace: Trace, live: Mapping[str, torch.Tensor]
) -> Landing:
    """`saved` describes the engine's checkpoint, with its trace. Only names that it lacks are traced anew."""
    version = {name: Kind(DTYPES[schema.dtypes[at]], schema.shapes[at]) for name, at in schema.index.items()}
    _check_quantisation(host, version, saved)
    transposed = _transposed(version, saved)
    version |= {name: version[name]._replace(shape=saved[name].shape) for name in transposed}
    _check_shapes(version, saved)
    new = {name: kind for name, kind in version.items() if not _loads_alike(kind, saved.get(name))}
    extra = saved_trace if saved_trace.failure else _trace_new(host, new, saved)
    if extra.failure:
        if not saved:
            raise WeightsError(
                f"The engine's checkpoint is not on its machine, and {extra.failure}, so nothing says which tensors "
                "it takes. Nothing was written. Start it from a local checkpoint."
            )
        published = version.keys() & saved.keys()
        kinds = {**saved, **{name: version[name] for name in published}}
        landing = Landing(kinds, published, Trace(failure=extra.failure), transposed)
        landing.lacking = _lacking(landing, live)
        return landing
    extra = only(extra, new.keys())
    stale = _superseded(saved_trace, extra, version, saved)
    kept = only(saved_trace, saved.keys() - new.keys() - stale)
    merged = Trace(
        kept.copies + extra.copies,
        list(dict.fromkeys(kept.computed + extra.computed)),
        kept.fills | extra.fills,
        kept.filled_with | extra.filled_with,
        kept.layouts | extra.layouts,
    )
    kinds = {name: kind for name, kind in saved.items() if name not in stale} | version
    landing = Landing(kinds, set(version), merged, transposed)
    landing.tied, landing.lacking = _tied(landing, live), _lacking(landing, live)
    return landing


def only(whole: Trace, names: Collection[str], foreign: Collection[str] = ()) -> Trace:
    """The part of a trace that concerns `names`, less what reaches the owners in `foreign`."""
    return Trace(
        [copy for copy in whole.copies if copy.name in names and copy.owner not in foreign],
        [(o, c) for o, c in whole.computed if o not in foreign and all(name in names for name, _ in c.reads)],
        {owner: value for owner, value in whole.fills.items() if owner not in foreign},
        {(name, owner) for name, owner in whole.filled_with if name in names and owner not in foreign},
        whole.layouts,
        whole.failure,
    )


def _loads_alike(kind: Kind, saved: Kind | None) -> bool:
    return saved is not None and (kind.dtype == saved.dtype or widens(kind.dtype, saved.dtype))


def _trace_new(host: Host, new: Mapping[str, Kind], saved: Mapping[str, Kind]) -> Trace:
    if not new:
        return Trace()
    found = trace(host, new)
    mixed = any(len(computed.reads) > 1 for _, computed in found.computed)
    if saved and (found.failure or mixed):  # some loaders insist on a whole checkpoint
        found = trace(host, {**saved, **new})
    if found.culprit in new:
        raise WeightsError(
            f"The engine cannot load the published tensors: {found.failure}. Nothing was written. Check that trainer "
            "and engine load the same model, or leave that tensor out (capture.exclude=)."
        )
    return found


def _swapped(dims: tuple[int, ...] | None) -> tuple[int, ...]:
    assert dims is not None
    return *dims[:-2], dims[-1], dims[-2]


def _transpose(shard: Shard) -> Shard:
    scatter = shard.scatter and Scatter(shard.scatter.cols, shard.scatter.rows)
    return Shard(shard.name, shard.tensor.mT, _swapped(shard.shape), _swapped(shard.offset), scatter=scatter)


def _transposed(version: Mapping[str, Kind], saved: Mapping[str, Kind]) -> set[str]:
    """Packed experts whose matrices are published transposed from the checkpoint's, as transformers keeps Qwen3-VL's.

    A square one cannot show it, so it goes with the others of its module.
    """
    packed = [n for n, kind in version.items() if len(kind.shape) == 3 and n in saved and ".experts." in f".{n}"]
    fitting = [name for name in packed if _swapped(version[name].shape) == saved[name].shape]
    modules = {name.rpartition(".")[0] for name in fitting if version[name].shape != saved[name].shape}
    return {name for name in fitting if name.rpartition(".")[0] in modules}


def _check_quantisation(host: Host, version: Mapping[str, Kind], saved: Mapping[str, Kind]) -> None:
    """A version must hold a quantised matrix as the engine's checkpoint does. Its scales show its format."""
    for name, kind in saved.items():
        if not (scale := _SCALE.fullmatch(name)):
            continue
        weight = scale[1] if scale[1] in version else f"{scale[1]}.weight"  # packed experts have no `.weight`
        is_dense = [weight in kinds and kinds[weight].dtype.itemsize > 1 for kinds in (version, saved)]
        if is_dense == [True, False] or prod(version.get(name, kind).shape) != prod(kind.shape):
            advice = f"Publish with capture=quantized capture.like={host.checkpoint}"
            if scale[2].endswith("scale_inv"):
                advice = "Publish with capture=fp8"
            elif scale[2].endswith("scales"):  # GPTQ's, AWQ's or gpt-oss's own layout
                advice = "No capture makes its format. Start it from a pulled version of capture=quantized"
            raise WeightsError(
                f"The engine's {scale[1]!r} is quantised, and the version does not hold it in that format. "
                f"Nothing was written. {advice}."
            )


def _check_shapes(version: Mapping[str, Kind], saved: Mapping[str, Kind]) -> None:
    """A loader takes its rank's slice of whatever it is given, so the engine's checkpoint must say what fits."""
    unfit = [
        f"{name!r} is {kind.shape}, not {saved[name].shape}"
        for name, kind in version.items()
        if name in saved and kind.shape != saved[name].shape
    ]
    if unfit:
        raise WeightsError(
            f"The published tensors do not fit the engine's checkpoint: {listed(unfit)}. Nothing was written. "
            "Check that both load the same model."
        )


def _superseded(saved_trace: Trace, extra: Trace, version: Collection[str], saved: Collection[str]) -> set[str]:
    """The checkpoint's tensors that are published under other names. Given both, vLLM's reload keeps the first."""
    renamed = {copy.owner for copy in extra.copies if copy.name not in saved}
    old = [copy for copy in saved_trace.copies if copy.owner in renamed and copy.name not in version]
    if short := _filled(old) - _filled(extra.copies):
        raise WeightsError(
            f"The version fills only a part of the engine's {listed(map(repr, short))}, under other names than its "
            "checkpoint's. Nothing was written. Publish under the checkpoint's names, as publish(model) does."
        )
    return {copy.name for copy in old}


def _filled(copies: Iterable[Copy]) -> Counter[str]:
    """How many elements of each owner are written."""
    counts = Counter[str]()
    for owner, _, size in {(copy.owner, copy.start, copy.box.size) for copy in copies}:
        counts[owner] += prod(size)
    return counts


def _tied(landing: Landing, live: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """Loaders skip a tied head. Map it onto its partner, so that a head which differs is refused and not dropped."""
    return {
        head: copy.name
        for head in (landing.published & live.keys()) - landing.boxes.keys()
        for owner, copies in landing.copies_into.items()
        if live.get(owner) is live[head]
        for copy in copies
        if copy.name in landing.published and landing.kinds[copy.name] == landing.kinds[head]
    }


def _lacking(landing: Landing, live: Mapping[str, torch.Tensor]) -> list[str]:
    """What the loader takes and the version leaves out, less what a trainer may never hold.

    That is a tower of which nothing is published, a scale that was calibrated for inference, and a tied head.
    """
    towers = set(map(tower_of, landing.published))
    filled = {id(live[name]) for name in landing.published & live.keys()}
    return [
        name
        for name in sorted(landing.boxes.keys() - landing.published)
        if tower_of(name) in (None, *towers) and not _CALIBRATED.search(name) and id(live.get(name)) not in filled
    ]
