"""Keeps one model of one rank equal to a version and, for what the version leaves out, to its own checkpoint."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache, partial

import torch

from refit.pipeline.errors import InstallError, WeightsError
from refit.pipeline.geometry.tensors import Schema, Shard, listed
from refit.pipeline.stage import Change, Engine
from refit.stages.backends.weights.copies import Box, Kind
from refit.stages.engines.loader.evidence import Evidence, Live, are_powers_of_two
from refit.stages.engines.loader.mirror import check_room, lent, untouched_zeros
from refit.stages.engines.loader.paths import Reload, TensorPaths
from refit.stages.engines.loader.watch import Constant, Digests, RuntimeCopies, Unloaded, carried, differing, digests

Pieces = Mapping[Box, torch.Tensor]  # the boxes of one name that this rank's loader reads
Saved = Callable[[], Live]  # opens the engine's checkpoint, which few installs need


class ServedModel:
    """The subscriber verifies the shards. All other live memory is verified here, by digests taken when it was loaded.

    `prepare` and `drifted` run while the model serves, and `refresh` and `settle` in the pause. `note` is given
    whatever the user should be told.
    """

    paths: TensorPaths

    def __init__(self, evidence: Evidence, note: Callable[[str], None]) -> None:
        self.evidence, self._host, self._note = evidence, evidence.host, note
        self.shards: Sequence[Shard] = ()
        self.mirror: dict[str, Pieces] = {}
        self._blank: set[str] = set()  # names whose mirror began as zeros, not as what the engine held
        self._runtime_copies = RuntimeCopies(self._host.model)
        self._frozen: Digests = {}  # by name, of the tensors that the version leaves out
        self._loaded: Digests = {}  # by owner, of what the loader left
        self._sources: Digests = {}  # by name, of what it was given straight from the checkpoint
        self._unloaded = Unloaded()
        self._pending: set[str] = set()  # names that the next refresh must load or restore
        self._unset: list[Constant] = []  # and constants that it must set
        self._overwritten: set[str] = set()  # names that no longer have the checkpoint's values
        self._settled = False  # whether these paths have been through an install
        self._given: set[Reload] = set()  # the rest is about the install under way
        self._undo: list[tuple[Constant, torch.Tensor]] = []
        self._changed: set[str] | None = None  # None unless the last refresh was to a version

    def prepare(self, schema: Schema) -> None:
        """Choose a path for each tensor, and make the mirror. If this raises, the last choice stands."""
        saved = self.evidence.saved()
        paths = TensorPaths(self.evidence, schema, partial(self.evidence.why_unverified, saved=saved, remember=True))
        if not self.evidence.saved_trace.kinds and self.evidence.target is None:
            paths.check_cover()
        trace, reloads = paths.trace, [reload for reload in paths.reloads if reload.reason]
        kinds = {name: trace.kinds[name] for reload in reloads for name in sorted(reload.names)}
        if reloads and (why := self._host.cannot_reload(kinds, paths.reloaded_modules, trace.failure)):
            raise self._refusal(paths, why)
        self._fit_mirror(paths, saved)
        self._pending &= paths.frozen | paths.triggered_by.keys()
        self._pending.update(*(r.triggers for r in reloads if not paths.results_of[r] <= self._loaded.keys()))
        self._frozen = carried(self._frozen, paths.views(paths.frozen))
        self._loaded = carried(self._loaded, paths.results(r for r in paths.reloads if not r.names & self._pending))
        self._unloaded.adopt(paths.unloaded())
        self._unset = [constant for constant in paths.constants if not constant.holds()]
        published = [name for name in self.mirror if name in trace.published]
        mirrored = [trace.shard(name, box, piece) for name in published for box, piece in self.mirror[name].items()]
        self._settled &= hasattr(self, "paths") and self.paths.trace is trace
        self.paths, self._schema, self.shards = paths, schema, trace.completed(paths.shards + mirrored)

    def _fit_mirror(self, paths: TensorPaths, saved: Live) -> None:
        """Hold just the boxes that `paths` needs. New ones begin as the checkpoint's, and are due to be loaded."""
        trace, held = paths.trace, self.mirror
        # What an earlier history has filled is kept, as nothing else has those values.
        names = (paths.not_in_place & held.keys()).union(*(reload.mirrored for reload in paths.mirrored))
        initial = saved.keys() - self._overwritten
        if unknown := names - trace.published - initial - held.keys():
            raise WeightsError(
                f"The engine must load {listed(map(repr, sorted(unknown)))} together with the published tensors, but "
                "neither the version nor its checkpoint has their present values. Nothing was written. "
                "Publish them too."
            )
        mirror, new = dict[str, Pieces](), {}
        for name in sorted(names):
            wanted = {box: Kind(trace.kinds[name].dtype, box.size) for box in trace.boxes.get(name, ())}
            if name in held and wanted == {box: (piece.dtype, box.size) for box, piece in held[name].items()}:
                mirror[name] = held[name]
            else:
                new[name] = wanted
        parts = [kind for wanted in new.values() for kind in wanted.values()]
        check_room(parts, self._host.local_ranks, paths.mirrored[0].reason if paths.mirrored else None)
        blanks = iter(untouched_zeros(parts))
        mirror |= {name: {box: next(blanks) for box in wanted} for name, wanted in new.items()}
        for name in new.keys() & initial:
            for box, piece in mirror[name].items():
                piece.copy_(box.of(saved[name]))
        self.mirror, self._blank = mirror, (self._blank & names - new.keys()) | (new.keys() - initial)
        self._pending |= new.keys()

    def check_memory(self, paused: bool) -> None:
        """A reload that ran out of device memory would do so again in the undo."""
        if (modules := self.paths.reloaded_modules) and (why := self._host.lacks_memory(modules, paused)):
            raise self._refusal(self.paths, why)

    def _refusal(self, paths: TensorPaths, why: str) -> WeightsError:
        reason = next(reload.reason for reload in paths.reloads if reload.reason)
        return WeightsError(
            f"{self._host.name} would have to load some weights a second time, because {reason}. But {why} "
            "Nothing was written."
        )

    def drifted(self) -> list[str]:
        """Read all that the shards do not cover, and name what is no longer as it was left."""
        paths = self.paths
        self._runtime_copies.look({owner for reload in paths.reloads for owner in reload.owners})
        frozen = differing(self._frozen, paths.views(self._frozen))
        loaded = differing(self._loaded, paths.results(paths.reloads))
        unloaded = self._unloaded.drifted(paths.unloaded())
        self._pending.update(frozen, *(r.triggers for r in paths.reloads if paths.results_of[r] & loaded.keys()))
        self._unset = [constant for constant in paths.constants if not constant.holds()]
        # Before the first install by these paths, what is unset or pending has not drifted: it has yet to be written.
        unset, pending = ([c.owner for c in self._unset], sorted(self._pending)) if self._settled else ([], [])
        return list(dict.fromkeys([*frozen, *loaded, *unloaded, *unset, *paths.badly_packed()])) or pending

    def refresh(self, change: Change) -> None:
        paths, self._changed = self.paths, None
        changed = set(change.names)
        changed |= {alias for alias, name in self._schema.ties.items() if name in changed}
        changed |= {name for head, name in paths.trace.tied.items() if head in changed}
        changed &= paths.trace.published
        due = {paths.triggered_by[name] for name in (changed | self._pending) & paths.triggered_by.keys()}
        saved = cache(self.evidence.saved)
        if change.version is None:
            due = {reload for reload in due if not reload.reason}
            if lost := self._blank & {name for reload in self._given for name in reload.names}:
                raise InstallError(f"The mirror never had the engine's first {listed(sorted(lost), 3)} to put back")
            for constant, before in reversed(self._undo):
                constant.write(before)
        else:
            self._undo += [(constant, constant.read().clone()) for constant in self._unset]
            for constant in self._unset:
                constant.write(constant.bits)
        due |= self._given  # by the install that this undoes, if any
        self._restore(self._pending & paths.frozen, saved)
        owners = {copy.owner for name in changed for copy in paths.trace.copies_of.get(name, ())}
        if change.version is not None:
            self._check_scales(owners & paths.written.keys())
        paths.pack()
        self._runtime_copies.before_refresh(tensor for owner in owners for tensor in paths.live(owner))
        self._unloaded.before_refresh(paths.unloaded())
        alone = [reload for reload in paths.reloads if reload in due and reload.in_place and reload.modules]
        self._load([reload for reload in paths.reloads if reload in due and reload not in alone], saved)
        for reload in alone:
            self._load_from_live_memory(reload, saved)
        self._runtime_copies.update_exact_copies()
        self._host.rederive(paths.plain_modules)
        self._loaded |= digests(paths.results(due))
        self._warn()
        self._changed = None if change.version is None else changed

    def _check_scales(self, owners: set[str]) -> None:
        """An engine that rounds FP8 scales to powers of two changes nothing only while they already are."""
        if rounded := sorted(o for o in owners & self.evidence.rounded if not are_powers_of_two(self.paths.written[o])):
            self.evidence.disprove(rounded, "it requantises FP8 weights whose scales are not powers of two")
            raise InstallError(
                f"The engine would requantise {listed(map(repr, rounded), 3)}, which are not powers of two. The next "
                "install goes through a mirror. To stay in place, begin a history with capture.scales=power_of_two"
            )

    def rehearse(self) -> None:
        """Derive again what the engine derives. From the same weights, that gives the same."""
        self._host.rederive(self.paths.plain_modules)

    def settle(self) -> None:
        """The install has ended, done or undone. Switch to in-place writes wherever a load has verified them."""
        changed, self._given, self._undo, self._changed = self._changed, set(), [], None
        if changed is None:
            return
        self._overwritten |= changed
        self._unset, self._blank, self._settled = [], set(), True
        if (self.paths.unverified - self.evidence.repacked.keys()) & self.evidence.trusted.keys():
            self.prepare(self._schema)

    def _restore(self, names: set[str], saved: Saved) -> None:
        """Copy frozen tensors back from the engine's checkpoint, which is right only if their digests come back."""
        trace = self.paths.trace
        for name in names:
            for copy in trace.copies_of[name]:
                values = copy.box.of(self._from_checkpoint(name, saved)).to(trace.owners[copy.owner].dtype)
                copy.write(self.paths.written[copy.owner], values)
        if wrong := differing(self._frozen, self.paths.views(names)):
            raise _unrestorable(wrong)
        self._pending -= names

    def _from_checkpoint(self, name: str, saved: Saved) -> torch.Tensor:
        tensor = saved().get(name)
        if tensor is None or tensor.shape != self.paths.trace.kinds[name].shape or name in self._overwritten:
            raise _unrestorable([name])
        return tensor

    def _pieces(self, name: str, saved: Saved) -> Pieces:
        trace = self.paths.trace
        if name in self.mirror:
            return self.mirror[name]
        if name in self.paths.not_in_place:  # the version has none of its reload's mirrored names
            pieces = {box: box.of(self._from_checkpoint(name, saved)) for box in trace.boxes.get(name, ())}
            found = digests({name: list(pieces.values())})[name]
            if self._sources.setdefault(name, found) != found:
                raise _unrestorable([name])
            return pieces
        return {copy.box: copy.read(self.paths.written[copy.owner]) for copy in trace.copies_of.get(name, ())}

    def _load_from_live_memory(self, reload: Reload, saved: Saved) -> None:
        """Have the engine recompute what comes from a module's scalars. Its weights must come out as they went in."""
        paths, kept = self.paths, dict[str, dict[Box, torch.Tensor]]()
        before = digests(paths.views(reload.in_place))
        copies = [copy for name in reload.in_place for copy in paths.trace.copies_of[name]]
        for copy in copies:
            kept.setdefault(copy.name, {})[copy.box] = copy.read(paths.written[copy.owner]).to("cpu", copy=True)
        try:
            self._load([reload], saved, kept)
            now = {n: [c.shard(*paths.live(c.owner)) for c in paths.trace.copies_of[n]] for n in reload.in_place}
            if changed := sorted(differing(before, now)):
                reason = f"it changes {changed[0]!r} when the scales beside it change"
                self.evidence.disprove({owner for r in paths.reloads if r.modules for owner in r.owners}, reason)
                raise InstallError(f"The next install goes through a mirror, because {reason}")
        except BaseException:  # the undo must find the weights as they were written
            for copy in copies:
                copy.write(paths.written[copy.owner], kept[copy.name][copy.box])
            raise

    def _load(self, reloads: Sequence[Reload], saved: Saved, kept: Mapping[str, Pieces] = {}) -> None:
        if not reloads:
            return
        given = {name: kept.get(name) or self._pieces(name, saved) for r in reloads for name in sorted(r.names)}
        triggers = {name for reload in reloads for name in reload.triggers}
        self._given.update(reloads)
        self._pending |= triggers
        weights = ((name, _assembled(self.paths.trace.kinds[name], pieces)) for name, pieces in given.items())
        self._host.reload(weights, [module for reload in reloads for module in reload.modules])
        for reload in reloads:
            self._judge(reload.owners & self.paths.unverified, given)
        self._pending -= triggers

    def _judge(self, owners: set[str], given: Mapping[str, Pieces]) -> None:
        """Compare unverified owners with what was just loaded, to learn whether post-processing changes them."""
        evidence, trace = self.evidence, self.paths.trace

        def loaded(name: str, box: Box) -> torch.Tensor:
            pieces = given[name]  # a name's pieces are its boxes, or else the whole of it
            return pieces[box] if box in pieces else box.of(*pieces.values())

        live = {owner: tensor for owner in owners - evidence.repacked.keys() for tensor in self.paths.live(owner)}
        for owner, tensor in live.items():
            if name := evidence.compare(owner, trace.copies_into[owner], tensor, trace, loaded):
                evidence.disprove([owner], f"it changes {name!r} after loading")
            elif evidence.was_shuffled(owner, live):
                del evidence.trusted[owner]
                raise InstallError(f"The engine rearranged {owner!r} at its start, but its reload does not. Restart it")

    def _warn(self) -> None:
        if stale := self._runtime_copies.after_refresh():
            self._note(
                f"The engine's {listed(map(repr, stale))} may be a copy of a weight, made at run time. It stayed the "
                "same when the weight changed, so the engine may be computing with old values."
            )
        if lost := self._unloaded.after_refresh(self.paths.unloaded()):
            self._note(f"The engine's {listed(map(repr, lost))} changed, and no checkpoint has a value to restore.")


def _assembled(kind: Kind, pieces: Pieces) -> torch.Tensor:
    """A tensor to give a loader: the pieces in their places, and zeros around them."""
    if (piece := pieces.get(Box.around(kind.shape))) is not None and piece.is_contiguous():
        return lent(piece).to(kind.dtype)
    (tensor,) = untouched_zeros([kind])
    for box, piece in pieces.items():
        box.of(tensor).copy_(piece)
    return tensor


def _unrestorable(names: Collection[str]) -> InstallError:
    return InstallError(
        f"The engine has lost {listed(map(repr, sorted(names)))}, which the version leaves out and which its "
        "checkpoint does not have as they were. Publish them too, or restart the engine"
    )


class LiveReader(Engine):
    """Offers every tensor that the loader only copies, and makes no mirror.

    It reads through learned layouts before they are trusted: a tensor that matches its digest shows them to be right.
    """

    def __init__(self, models: Sequence[Evidence]) -> None:
        self._models = models
        self._schema: Schema | None = None
        self._paths: list[TensorPaths] = []
        self._inexact: set[str] | None = None  # float32 tensors that hold more than the version's bfloat16 can
        self._shards: Sequence[Shard] = ()

    def shards(self, schema: Schema) -> Sequence[Shard]:
        if schema != self._schema or any(paths.outdated() or paths.badly_packed() for paths in self._paths):
            self._paths = [TensorPaths(m, schema, partial(m.known_to_repack, saved=m.saved())) for m in self._models]
            self._schema, self._inexact = schema, None
        inexact = {name for paths in self._paths for name, low in paths.lows if not low.holds()}
        inexact |= {c.name for paths in self._paths for o in paths.badly_packed() for c in paths.trace.copies_into[o]}
        if inexact != self._inexact:
            self._inexact = inexact
            every = (shard for paths in self._paths for shard in paths.trace.completed(paths.shards))
            self._shards = [shard for shard in every if shard.name not in inexact]
        return self._shards

    def ignores(self, name: str) -> bool:
        return True
