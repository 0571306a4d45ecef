"""Where the loader would put the tensors of one version, and whether they fit the engine's checkpoint at all."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from math import prod

import torch

from refit.pipeline.errors import WeightsError
from refit.pipeline.geometry.tensors import Dims, Scatter, Schema, Shard, listed
from refit.stages.backends.weights.copies import Box, Copy, Kind
from refit.stages.backends.weights.modules import tower_of
from refit.stages.engines.loader.host import Host
from refit.stages.engines.loader.trace import Trace, trace, widens

_CALIBRATED = re.compile(r"\.(q|k|v|kv|prob|input|input_global|output)_(scale|zero_point)$")
_SCALE = re.compile(r"(.+?)(\.weight_scale|\.weight_scale_inv|_scale_inv|\.scales|_scales)")


@dataclass
class VersionTrace(Trace):
    """The trace of a version's tensors, and of those in the engine's checkpoint that it leaves out.

    Shapes and boxes are the loader's. They differ from the version's only for the tensors in `transposed`.
    """

    published: set[str] = field(default_factory=set)  # the names that the version has
    transposed: set[str] = field(default_factory=set)
    tied: dict[str, str] = field(default_factory=dict)  # a name that the loader skips -> the one with its memory
    lacking: list[str] = field(default_factory=list)  # the model's tensors that a complete version would have too

    @cached_property
    def boxes(self) -> dict[str, list[Box]]:
        """The parts of each tensor that this rank's loader reads."""
        if self.failure:
            return {name: [Box.around(kind.shape)] for name, kind in self.kinds.items()}
        found = {name: {copy.box for copy in copies} for name, copies in self.copies_of.items()}
        for name, box in {read for _, computed in self.computed for read in computed.reads}:
            found[name] = {box} if found.get(name, {box}) == {box} else {Box.around(self.kinds[name].shape)}
        return {name: sorted(boxes) for name, boxes in found.items()}

    def shard(self, name: str, box: Box, memory: torch.Tensor, scatter: Scatter | None = None) -> Shard:
        """Says that `memory` holds this box of the loader's, in the version's terms."""
        if name not in self.transposed:
            return Shard(name, memory, self.kinds[name].shape, box.offset, scatter=scatter)
        scatter = scatter and Scatter(scatter.cols, scatter.rows)
        return Shard(name, memory.mT, _swapped(self.kinds[name].shape), _swapped(box.offset), scatter=scatter)

    def completed(self, shards: list[Shard]) -> list[Shard]:
        """Adds the shards of tied names, and an empty one for each tensor that the version lacks."""
        more = [shard._replace(name=head) for head, name in self.tied.items() for shard in shards if shard.name == name]
        for name in self.lacking:
            dtype, shape = self.kinds[name]
            more.append(Shard(name, torch.zeros((0,) * len(shape), dtype=dtype), shape, (0,) * len(shape)))
        return shards + more


def trace_version(host: Host, schema: Schema, saved: Trace, live: Mapping[str, torch.Tensor]) -> VersionTrace:
    """`saved` is the trace of the engine's checkpoint. Only names that it lacks are traced anew."""
    version = {name: Kind.of(name, schema) for name in schema.index}
    _check_quantisation(host, version, saved.kinds)
    transposed = _transposed(version, saved.kinds)
    version |= {name: version[name]._replace(shape=saved.kinds[name].shape) for name in transposed}
    _check_shapes(version, saved.kinds)
    new = {name: kind for name, kind in version.items() if not _loads_alike(kind, saved.kinds.get(name))}
    extra = saved if saved.failure else _trace_new(host, new, saved.kinds)
    if extra.failure and not saved.kinds:
        raise WeightsError(
            f"The engine's checkpoint is not on its machine, and {extra.failure}, so nothing says which tensors "
            "it takes. Nothing was written. Start it from a local checkpoint."
        )
    if extra.failure:
        version = {name: kind for name, kind in version.items() if name in saved.kinds}
        found = VersionTrace(saved.kinds | version, failure=extra.failure)
    else:
        extra = extra.only(new)
        stale = _superseded(saved, extra, version)
        kept = saved.only(saved.kinds.keys() - new.keys() - stale)
        found = VersionTrace(
            {name: kind for name, kind in saved.kinds.items() if name not in stale} | version,
            kept.copies + extra.copies,
            list(dict.fromkeys(kept.computed + extra.computed)),
            kept.fills | extra.fills,
            kept.filled_with | extra.filled_with,
            kept.owners | extra.owners,
        )
    found.published, found.transposed = set(version), transposed
    found.tied, found.lacking = _tied(found, live), _lacking(found, live)
    return found


def _loads_alike(kind: Kind, saved: Kind | None) -> bool:
    return saved is not None and (kind.dtype == saved.dtype or widens(kind.dtype, saved.dtype))


def _trace_new(host: Host, new: Mapping[str, Kind], saved: Mapping[str, Kind]) -> Trace:
    if not new:
        return Trace({})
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


def _swapped(dims: Dims) -> Dims:
    return *dims[:-2], dims[-1], dims[-2]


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
            elif scale[2].endswith(".scales"):  # GPTQ's or AWQ's layout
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


def _superseded(saved: Trace, extra: Trace, version: Collection[str]) -> set[str]:
    """The checkpoint's tensors that are published under other names. Given both, vLLM's reload keeps the first."""
    renamed = {copy.owner for copy in extra.copies if copy.name not in saved.kinds}
    old = [copy for copy in saved.copies if copy.owner in renamed and copy.name not in version]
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


def _tied(found: VersionTrace, live: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """Loaders skip a tied head. Map it onto its partner, so that a head which differs is refused and not dropped."""
    return {
        head: copy.name
        for head in (found.published & live.keys()) - found.boxes.keys()
        for owner, copies in found.copies_into.items()
        if live.get(owner) is live[head]
        for copy in copies
        if copy.name in found.published and found.kinds[copy.name] == found.kinds[head]
    }


def _lacking(found: VersionTrace, live: Mapping[str, torch.Tensor]) -> list[str]:
    """What the loader takes and the version leaves out, less what a trainer may never hold.

    That is a tower of which nothing is published, a scale that was calibrated for inference, and a tied head.
    """
    towers = set(map(tower_of, found.published))
    filled = {id(live[name]) for name in found.published & live.keys()}
    return [
        name
        for name in sorted(found.boxes.keys() - found.published)
        if tower_of(name) in (None, *towers) and not _CALIBRATED.search(name) and id(live.get(name)) not in filled
    ]
