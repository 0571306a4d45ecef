"""One model's traces, and the evidence that its tensors stay as its loader leaves them."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import torch
from torch import nn

from refit.pipeline.errors import RefitError
from refit.pipeline.geometry.tensors import Schema
from refit.stages.backends.weights.checkpoints import open_checkpoint
from refit.stages.engines.loader.copies import Box, Copy, Kind, are_powers_of_two, halves, shuffled
from refit.stages.engines.loader.host import Host
from refit.stages.engines.loader.landing import Landing, Piece, grouped, land, only
from refit.stages.engines.loader.layouts import Exponents, Layout, Moved, NotLearnedError, Probe, keeps_layout
from refit.stages.engines.loader.trace import Trace, tensors_of, trace
from refit.stages.engines.loader.watch import digests, storage_of

Live = Mapping[str, torch.Tensor]
NOTHING = Schema((), (), ())


class ModelMapping:
    """A trace shows what the loader does, but not what post-processing then makes of it.

    A probe can show that, and the trace's copies are then relocated. Either way, an owner is trusted only once its
    live memory has been seen to equal what was loaded into it: the engine's checkpoint, or a mirror. That holds for
    as long as the owner keeps its layout, whatever is written later.

    For a draft model, `target` is the host of the model that it drafts for.
    """

    def __init__(self, host: Host, target: Host | None = None) -> None:
        self.host, self.target = host, target
        self.repacked: dict[str, str] = {}  # owners that differed right after a load, with the reason
        self.layouts: dict[str, Layout] = {}  # of the owners in modules whose post-processing has been learned
        self.powers_of_two: set[str] = set()  # trusted FP8 scales that have never been seen to hold anything else
        self._probes: dict[str, Probe] = {}  # by owner; modules of one kind share one
        self._probed: dict[str, object] = {}  # the layout that each owner had then
        self._shuffled: dict[object, bool] = {}  # by family: whether it held the checkpoint's values in another order
        self.untraced: str | None = None  # a reason to use no trace
        self._plain: dict[str, object] = {}  # trusted owners, with their layouts
        self._checkpoint_trace: tuple[dict[str, Kind], Trace, dict[str, list[Copy]]] | None = None
        self._last: tuple[object, Landing] | None = None

    def live(self) -> dict[str, torch.Tensor]:
        return dict(tensors_of(self.host.model))

    def saved(self) -> dict[str, torch.Tensor]:
        """The engine's own checkpoint, mapped anew for each use, so that nothing depends on its files meanwhile."""
        with suppress(RefitError):  # a folder with only a config, or a format of the engine's own
            return open_checkpoint(self.host.checkpoint)[0] if self.host.checkpoint else {}
        return {}

    def saved_kinds(self) -> Mapping[str, Kind]:
        return self._traced()[0]

    def shared(self, live: Live) -> set[str]:
        """The owners that a draft shares with its target. The target's tensors say what they hold."""
        theirs = {storage_of(tensor) for tensor in self.target.model.parameters()} if self.target else set()
        return {owner for owner, tensor in live.items() if storage_of(tensor) in theirs}

    def landing(self, schema: Schema, live: Live) -> Landing:
        if self._last is None or self._last[0] != (schema, self.untraced):
            kinds, saved_trace, _ = self._traced()
            follows = self.target is None or (
                self.target.checkpoint == self.host.checkpoint and not saved_trace.failure
            )
            saved_trace = Trace(failure=self.untraced) if self.untraced else saved_trace
            found = land(self.host, schema if follows else NOTHING, kinds, saved_trace, live)
            if self.target:  # with no trace, its loader could overwrite what it shares
                mine = Trace() if found.trace.failure else only(found.trace, found.kinds, self.shared(live))
                found = Landing(found.kinds, found.published, mine, found.transposed)
            self._learn(found, live)
            relocated = replace(found.trace, copies=self._relocated(found.trace.copies))
            self._last = (schema, self.untraced), replace(found, trace=relocated)
        return self._last[1]

    def explains(self, owner: str, live: Live) -> bool:
        """Whether all that post-processing does to the module of `owner` is in `layouts`."""
        return owner in self.layouts and owner in live and self._probed[owner] == layout_of(live[owner])

    def _learn(self, landing: Landing, live: Live) -> None:
        """Probe one module of each kind, unless its live weights show that post-processing leaves them alone."""
        modules: dict[nn.Module, dict[str, str]] = {}
        for owner in landing.copies_into:
            path, _, name = owner.rpartition(".")
            modules.setdefault(self.host.model.get_submodule(path), {})[name] = owner
        probes: dict[object, Probe] = {}
        saved, loaded = self.saved(), landing.trace.layouts

        def is_plain(owner: str) -> bool:
            return keeps_layout(loaded[owner], live[owner]) and not self.why_unverified(owner, live, saved)

        for module, owners in modules.items():
            if self.host.processes(module) and all(o in live and o not in self._probes for o in owners.values()):
                forms = [(name, layout_of(loaded[o]), layout_of(live[o])) for name, o in sorted(owners.items())]
                kind = (type(module), type(getattr(module, "quant_method", None)), *forms)
                if is_first := kind not in probes:
                    probes[kind] = Probe(self.host, module, {name: loaded[owner] for name, owner in owners.items()})
                for owner in owners.values():
                    self._probes[owner], self._probed[owner] = probes[kind], layout_of(live[owner])
                if is_first and (self.host.transforms(module) or not all(map(is_plain, owners.values()))):
                    probes[kind].run()
                self.layouts |= {owners[name]: layout for name, layout in probes[kind].layouts.items()}
            self._check_relocation(owners.values(), landing)

    def _check_relocation(self, owners: Collection[str], landing: Landing) -> None:
        """Forget a module's layouts unless they can place all of the loader's copies."""
        try:
            for owner in owners:
                self._relocated([*landing.copies_into[owner], *self._traced()[2].get(owner, ())])
        except NotLearnedError as error:
            for owner in owners:
                if self.layouts.pop(owner, None):
                    self._probes[owner].failure = str(error)

    def _relocated(self, copies: Iterable[Copy]) -> list[Copy]:
        layouts = self.layouts
        return [moved.relocate(c) if isinstance(moved := layouts.get(c.owner), Moved) else c for c in copies]

    def rounds_scales(self, owner: str) -> bool:
        return owner not in self._probes or self._probes[owner].rounds_scales

    def was_shuffled(self, owner: str, live: Live) -> bool:
        return self._shuffled.get(_family(owner, live), False)

    def failure(self) -> str | None:
        return self._traced()[1].failure

    def trusts(self, owner: str, live: Live) -> bool:
        return owner in live and self._plain.get(owner) == layout_of(live[owner])

    def distrust(self, owner: str) -> None:
        self._plain.pop(owner, None)

    def known_to_repack(self, owner: str, live: Live, saved: Live) -> str | None:
        """Why `owner` cannot be compared with a version. The weights may have left the checkpoint long ago."""
        if (probe := self._probes.get(owner)) and probe.has_run:
            changed = owner not in self.layouts and owner.rpartition(".")[2] in probe.changed
            if changed or probe.rounds_scales:
                return self.why_unverified(owner, live, saved)
        return self.repacked.get(owner)

    def why_unverified(self, owner: str, live: Live, saved: Live, remember: bool = False) -> str | None:
        """Why `owner` is not trusted, after comparing it with the engine's checkpoint if need be.

        With `remember`, it also looks for a shuffle. That is slow, so one owner answers for its whole family.
        """
        if self.trusts(owner, live):
            return None
        if owner in self.repacked:
            return self.repacked[owner]
        kinds, saved_trace, copies_into = self._traced()
        copies = self._relocated(copies_into.get(owner, ()))
        if not copies or any(c.name not in saved or saved[c.name].shape != kinds[c.name].shape for c in copies):
            return f"its checkpoint on this machine has nothing to check {owner!r} against"
        if not (name := self.compare(owner, copies, live, saved_trace, lambda name, box: box.of(saved[name]))):
            return None
        if remember and not self.layouts.get(owner) and (family := _family(owner, live)) not in self._shuffled:
            self._shuffled[family] = shuffled((c.view(live[owner]), c.box.of(saved[c.name])) for c in copies)
        failure = owner in self._probes and self._probes[owner].failure
        return f"its {name!r} differs from what its checkpoint holds" + (f", and {failure}" if failure else "")

    def compare(
        self, owner: str, copies: Sequence[Copy], live: Live, found: Trace, loaded: Callable[[str, Box], torch.Tensor]
    ) -> str | None:
        """Trust `owner` if it holds what `loaded` gives, or name a tensor that it does not hold."""
        tensor = live[owner]
        if isinstance(layout := self.layouts.get(owner), Exponents):
            tensor = layout.unpack(tensor)
            if not layout.agree(tensor, live[owner]):
                return copies[0].name
        for some in (copies[:1], copies[1:]):  # most often the first already differs
            mine = {str(number): [copy.shard(tensor)] for number, copy in enumerate(some)}
            dtype = copies[0].dtype or tensor.dtype
            cast = (loaded(copy.name, copy.box).to(found.layouts[owner].dtype).to(dtype) for copy in some)
            theirs = digests({str(number): [values] for number, values in enumerate(cast)})
            for copy, (key, digest) in zip(some, digests(mine).items(), strict=True):
                if digest != theirs[key]:
                    return copy.name
        self._plain[owner] = layout_of(live[owner])
        if owner in self._probes and self._probes[owner].is_fp8 and are_powers_of_two(tensor):
            self.powers_of_two.add(owner)
        return None

    def _traced(self) -> tuple[dict[str, Kind], Trace, dict[str, list[Copy]]]:
        if self._checkpoint_trace is None:
            kinds = {name: Kind(tensor.dtype, tuple(tensor.shape)) for name, tensor in self.saved().items()}
            found = trace(self.host, kinds) if kinds else Trace()
            self._checkpoint_trace = kinds, found, grouped(found.copies, lambda copy: copy.owner)
        return self._checkpoint_trace


def layout_of(tensor: torch.Tensor) -> object:
    return tensor.dtype, tensor.shape, tensor.stride()


def _family(owner: str, live: Live) -> object:
    """The same for the same parameter of like modules."""
    return owner.rpartition(".")[2], layout_of(live[owner])


def in_place(
    landing: Landing, names: Collection[str], live: Live
) -> tuple[list[Piece], list[tuple[Copy, torch.Tensor]]]:
    """Views of live memory in the version's dtypes, and the low halves of those that the engine has widened."""
    pieces, lows = [], []
    for copy in landing.trace.copies:
        if copy.name in names:
            view = copy.view(live[copy.owner])
            if view.dtype != landing.kinds[copy.name].dtype:
                low, view = halves(view)
                lows.append((copy, low))
            pieces.append(Piece(copy.name, copy.box, view, copy.scatter))
    return pieces, lows
