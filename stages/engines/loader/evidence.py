"""What is known of how one model is loaded, and which of its tensors have been seen to bear that out."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import torch
from torch import nn

from refit.pipeline.errors import RefitError
from refit.pipeline.geometry.tensors import Schema
from refit.pipeline.memory.bits import integers
from refit.stages.backends.weights.checkpoints import open_checkpoint
from refit.stages.backends.weights.copies import Box, Copy, Kind
from refit.stages.engines.loader.host import Host
from refit.stages.engines.loader.layouts import Exponents, Layout, Moved, NotLearnedError, Probe, form_of, keeps_layout
from refit.stages.engines.loader.trace import Trace, VersionTrace, trace, trace_version
from refit.stages.engines.loader.watch import digests, storage_of

Live = Mapping[str, torch.Tensor]
Loaded = Callable[[str, Box], torch.Tensor]  # gives what the loader was given for a box of a name
_SLAB_ELEMENTS = 1 << 20  # compared at a time, which bounds the memory that a comparison takes


class Evidence:
    """A trace shows what the loader does, but not what post-processing then makes of it.

    A probe can show that, and the trace's copies are then relocated. Either way, an owner is trusted only once its
    live memory has been seen to equal what was loaded into it: the engine's checkpoint, or a mirror. That holds for
    as long as the owner keeps its dtype, shape and strides, whatever is written later.

    For a draft model, `target` is the host of the model that it drafts for.
    """

    def __init__(self, host: Host, target: Host | None = None) -> None:
        self.host, self.target = host, target
        self.untraced: str | None = None  # a reason to use no trace
        self.trusted: dict[str, object] = {}  # owners, with the form that each had then
        self.repacked: dict[str, str] = {}  # owners that a load has left different, trusted or not, with the reason
        self.layouts: dict[str, Layout] = {}  # of the owners whose post-processing has been learned
        self.scalars: set[str] = set()  # tiny owners beside those, from which post-processing computes new values
        self.rounded: set[str] = set()  # trusted FP8 scales that the engine leaves alone only as powers of two
        self._probes: dict[str, Probe] = {}  # by owner; modules of one kind share one
        self._shuffled: dict[object, bool] = {}  # by family: whether it held the checkpoint's values in another order
        self._last: tuple[object, VersionTrace] | None = None

    def saved(self) -> dict[str, torch.Tensor]:
        """The engine's own checkpoint, mapped anew for each use, so that nothing depends on its files meanwhile."""
        with suppress(RefitError):  # a folder with only a config, or a format of the engine's own
            return open_checkpoint(self.host.checkpoint)[0] if self.host.checkpoint else {}
        return {}

    @cached_property
    def saved_trace(self) -> Trace:
        kinds = {name: Kind(tensor.dtype, tuple(tensor.shape)) for name, tensor in self.saved().items()}
        return trace(self.host, kinds) if kinds else Trace({})

    def shared(self, live: Live) -> set[str]:
        """The owners that a draft shares with its target. The target's tensors say what they hold."""
        theirs = {storage_of(tensor) for tensor in self.target.model.parameters()} if self.target else set()
        return {owner for owner, tensor in live.items() if storage_of(tensor) in theirs}

    def trace_of(self, schema: Schema, live: Live) -> VersionTrace:
        """Its copies say where each box lies after post-processing, as far as that can be learned."""
        if self._last is None or self._last[0] != (schema, self.untraced):
            saved = Trace(self.saved_trace.kinds, failure=self.untraced) if self.untraced else self.saved_trace
            follows = self.target is None or (self.target.checkpoint == self.host.checkpoint and not saved.failure)
            found = trace_version(self.host, schema if follows else Schema((), (), ()), saved, live)
            if self.target:  # with no trace it is given nothing, as its loader could overwrite what it shares
                found = replace(found.only(found.kinds, self.shared(live)), failure=None, tied={}, lacking=[])
            self._learn(found, live)
            self._last = (schema, self.untraced), replace(found, copies=self._relocated(found.copies))
        return self._last[1]

    def explains(self, owner: str, live: Live) -> bool:
        """Whether all that post-processing does with `owner` is in `layouts`."""
        name = owner.rpartition(".")[2]
        return owner in self.layouts and owner in live and self._probes[owner].forms[name] == form_of(live[owner])

    def _learn(self, found: VersionTrace, live: Live) -> None:
        """Probe one module of each kind, unless its live weights show that post-processing leaves them alone."""
        modules: dict[nn.Module, dict[str, str]] = {}
        for owner in found.copies_into:
            path, _, name = owner.rpartition(".")
            modules.setdefault(self.host.model.get_submodule(path), {})[name] = owner
        probes: dict[object, Probe] = {}
        saved, loaded = self.saved(), found.owners

        def is_plain(owner: str) -> bool:
            return keeps_layout(loaded[owner], live[owner]) and not self.why_unverified(owner, live, saved)

        for module, owners in modules.items():
            if self.host.processes(module) and all(o in live and o not in self._probes for o in owners.values()):
                forms = [(name, form_of(loaded[o]), form_of(live[o])) for name, o in sorted(owners.items())]
                kind = (type(module), type(getattr(module, "quant_method", None)), *forms)
                if is_first := kind not in probes:
                    probes[kind] = Probe(self.host, module, {name: loaded[owner] for name, owner in owners.items()})
                self._probes |= dict.fromkeys(owners.values(), probes[kind])
                if is_first and (self.host.transforms(module) or not all(map(is_plain, owners.values()))):
                    probes[kind].run()
                self.layouts |= {owners[name]: layout for name, layout in probes[kind].layouts.items()}
                self.scalars |= {owners[name] for name in probes[kind].scalars}
            self._check_relocation(owners.values(), found)

    def _check_relocation(self, owners: Collection[str], found: Trace) -> None:
        """Forget a module's layouts unless they can place all of the loader's copies."""
        try:
            for owner in owners:
                self._relocated([*found.copies_into[owner], *self.saved_trace.copies_into.get(owner, ())])
        except NotLearnedError as error:
            for owner in owners:
                if self.layouts.pop(owner, None):
                    self._probes[owner].failure = str(error)

    def _relocated(self, copies: Iterable[Copy]) -> list[Copy]:
        return [moved.relocate(c) if isinstance(moved := self.layouts.get(c.owner), Moved) else c for c in copies]

    def was_shuffled(self, owner: str, live: Live) -> bool:
        return self._shuffled.get(_family(owner, live), False)

    def disprove(self, owners: Collection[str], reason: str) -> None:
        """Post-processing has turned out to change `owners`, so from now on they go through a mirror."""
        self.rounded.difference_update(owners)
        self.repacked |= dict.fromkeys(owners, reason)

    def known_to_repack(self, owner: str, live: Live, saved: Live) -> str | None:
        """Why `owner` cannot be compared with a version. The weights may have left the checkpoint long ago."""
        if (probe := self._probes.get(owner)) and probe.changed is not None:
            changed = owner not in self.layouts and owner.rpartition(".")[2] in probe.changed
            if changed or probe.rounds_scales:
                return self.why_unverified(owner, live, saved)
        return self.repacked.get(owner)

    def why_unverified(self, owner: str, live: Live, saved: Live, remember: bool = False) -> str | None:
        """Why `owner` is not trusted, after comparing it with the engine's checkpoint if need be.

        With `remember`, it also looks for a shuffle. That is slow, so one owner answers for its whole family.
        """
        if owner in self.repacked:
            return self.repacked[owner]
        if owner in live and self.trusted.get(owner) == form_of(live[owner]):
            return None
        found = self.saved_trace
        copies = self._relocated(found.copies_into.get(owner, ()))
        if not copies or any(c.name not in saved or saved[c.name].shape != found.kinds[c.name].shape for c in copies):
            return f"its checkpoint on this machine has nothing to check {owner!r} against"
        if not (name := self.compare(owner, copies, live[owner], found, lambda name, box: box.of(saved[name]))):
            return None
        if remember and not self.layouts.get(owner) and (family := _family(owner, live)) not in self._shuffled:
            self._shuffled[family] = _is_shuffled((c.view(live[owner]), c.box.of(saved[c.name])) for c in copies)
        failure = owner in self._probes and self._probes[owner].failure
        return f"its {name!r} differs from what its checkpoint holds" + (f", and {failure}" if failure else "")

    def compare(
        self, owner: str, copies: Sequence[Copy], live: torch.Tensor, found: Trace, loaded: Loaded
    ) -> str | None:
        """Trust `owner` if its `live` memory holds what was `loaded`, or name a tensor that it does not hold."""
        tensor = live
        if isinstance(layout := self.layouts.get(owner), Exponents):
            tensor = layout.unpack(live)
            if not layout.agree(tensor, live):
                return copies[0].name
        for some in (copies[:1], copies[1:]):  # most often the first already differs
            mine = {str(number): [copy.shard(tensor)] for number, copy in enumerate(some)}
            dtype = copies[0].dtype or tensor.dtype
            cast = (loaded(copy.name, copy.box).to(found.owners[owner].dtype).to(dtype) for copy in some)
            theirs = digests({str(number): [values] for number, values in enumerate(cast)})
            for copy, (key, digest) in zip(some, digests(mine).items(), strict=True):
                if digest != theirs[key]:
                    return copy.name
        self.trusted[owner] = form_of(live)
        if owner in self._probes and self._probes[owner].rounds_scales and are_powers_of_two(tensor):
            self.rounded.add(owner)
        return None


def _family(owner: str, live: Live) -> object:
    """The same for the same parameter of like modules."""
    return owner.rpartition(".")[2], form_of(live[owner])


def are_powers_of_two(scales: torch.Tensor) -> bool:
    return scales.dtype == torch.float32 and not (integers(scales) & 0x7FFFFF).any()


def _is_shuffled(pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> bool:
    """Whether live tensors together hold the very values that were loaded, but most of them in other places."""
    balance, moved, count = torch.zeros(3, dtype=torch.int64, device="cpu"), 0, 0
    for live, loaded in map(torch.atleast_1d, pairs):
        rows = max(1, _SLAB_ELEMENTS // live[0].numel())
        for mine, theirs in zip(live.split(rows), loaded.split(rows), strict=True):
            mine, theirs = integers(mine.cpu()).long(), integers(theirs.to(live.dtype)).long()
            moved, count = moved + int((mine != theirs).sum()), count + mine.numel()
            balance += torch.stack([(mine**power - theirs**power).sum() for power in (1, 2, 3)])
    return moved > 0.75 * count and not balance.any()
