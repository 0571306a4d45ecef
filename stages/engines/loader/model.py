"""Keeps one model of one rank equal to a version and, for what the version leaves out, to its own checkpoint."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cache, partial

import torch

from refit.pipeline.errors import InstallError, WeightsError
from refit.pipeline.geometry.tensors import Schema, Shard, listed
from refit.pipeline.stage import Change, Engine
from refit.stages.engines.loader.box_mirror import BoxMirror, Pieces, assembled
from refit.stages.engines.loader.copies import Box, are_powers_of_two
from refit.stages.engines.loader.landing import Piece
from refit.stages.engines.loader.mapping import ModelMapping
from refit.stages.engines.loader.plan import Group, Plan
from refit.stages.engines.loader.watch import Constant, Digests, RuntimeCopies, Unloaded, carried, differing, digests

Saved = Callable[[], Mapping[str, torch.Tensor]]  # opens the engine's checkpoint, which few installs need


class ServedModel:
    """The subscriber verifies the shards. All other live memory is verified here, by digests taken when it was loaded.

    `prepare` and `drifted` run while the model serves, and `refresh` and `settle` in the pause. `note` is given
    whatever the user should be told.
    """

    plan: Plan

    def __init__(self, mapping: ModelMapping, note: Callable[[str], None]) -> None:
        self.mapping, self._host, self._note = mapping, mapping.host, note
        self.shards: Sequence[Shard] = ()
        self.mirror = BoxMirror(compact=True)
        self._runtime_copies = RuntimeCopies(self._host.model)
        self._frozen: Digests = {}  # by name, of the tensors that the version leaves out
        self._loaded: Digests = {}  # by owner, of what the loader left
        self._sources: Digests = {}  # by name, of what it was given straight from the checkpoint
        self._unloaded = Unloaded()
        self._pending: set[str] = set()  # names that the next refresh must load or restore
        self._unset: list[Constant] = []  # and constants that it must set
        self._overwritten: set[str] = set()  # names that no longer have the checkpoint's values
        self._settled = False  # whether this plan has been through an install
        self._newly_verified = False  # whether a load has since shown that more can be written in place
        self._given: set[Group] = set()  # the rest is about the install under way
        self._undo: list[tuple[Constant, torch.Tensor]] = []
        self._changed: set[str] | None = None  # None unless the last refresh was to a version

    def prepare(self, schema: Schema) -> None:
        """Choose a path for each tensor, and make the mirrors. If this raises, the last plan stands."""
        saved = self.mapping.saved()
        plan = Plan(self.mapping, schema, partial(self.mapping.why_unverified, saved=saved, remember=True))
        if not self.mapping.saved_kinds() and self.mapping.target is None:
            plan.check_cover()
        landing = plan.landing
        reloaded = [group for group in plan.groups if group.reason]
        kinds = {name: landing.kinds[name] for group in reloaded for name in sorted(group.names)}
        if reloaded and (why := self._host.cannot_reload(kinds, plan.reloaded_modules, landing.trace.failure)):
            raise self._refusal(plan, why)
        # A mirror that an earlier history filled is kept, as nothing else has those values.
        names = {name for group in plan.groups if group.reason for name in group.names & self.mirror.pieces.keys()}
        names |= {name for group in plan.mirrored for name in group.names}
        wanted = {name: (landing.kinds[name], landing.boxes.get(name, [])) for name in sorted(names)}
        initial = {name: saved[name] for name in wanted.keys() & saved.keys() - self._overwritten}
        if unknown := wanted.keys() - landing.published - initial.keys() - self.mirror.pieces.keys():
            raise WeightsError(
                f"The engine must load {listed(map(repr, sorted(unknown)))} together with the published tensors, but "
                "neither the version nor its checkpoint has their present values. Nothing was written. "
                "Publish them too."
            )
        reason = plan.mirrored[0].reason if plan.mirrored else None
        self._pending &= plan.frozen | plan.group_of.keys()
        self._pending |= set(self.mirror.keep(wanted, initial, self._host.local_ranks, reason))
        for group in plan.groups:
            if group.reason and not plan.results_of(group) <= self._loaded.keys():
                self._pending |= group.names
        self._frozen = carried(self._frozen, {name: plan.views(name) for name in plan.frozen})
        self._loaded = carried(self._loaded, plan.results([g for g in plan.groups if not g.names & self._pending]))
        self._unloaded.adopt(plan.unloaded())
        self._unset = [constant for constant in plan.constants if not constant.holds()]
        mirrored = [name for name in wanted if name in landing.published]
        pieces = [Piece(name, box, piece) for name in mirrored for box, piece in self.mirror.pieces[name].items()]
        self._newly_verified = False
        self._settled &= hasattr(self, "plan") and self.plan.landing is landing
        self.plan, self._schema, self.shards = plan, schema, landing.shards(plan.pieces + pieces)

    def check_memory(self, paused: bool) -> None:
        """A reload that ran out of device memory would do so again in the undo."""
        if (modules := self.plan.reloaded_modules) and (why := self._host.lacks_memory(modules, paused)):
            raise self._refusal(self.plan, why)

    def _refusal(self, plan: Plan, why: str) -> WeightsError:
        reason = next(group.reason for group in plan.groups if group.reason)
        return WeightsError(
            f"{self._host.name} would have to load some weights a second time, because {reason}. But {why} "
            "Nothing was written."
        )

    def drifted(self) -> list[str]:
        """Read all that the shards do not cover, and name what is no longer as it was left."""
        plan = self.plan
        self._runtime_copies.look({owner for group in plan.groups for owner in group.owners})
        frozen = differing(self._frozen, {name: plan.views(name) for name in self._frozen})
        loaded = differing(self._loaded, plan.results(plan.groups))
        unloaded = self._unloaded.drifted(plan.unloaded())
        self._pending.update(frozen, *(group.names for group in plan.groups if plan.results_of(group) & loaded.keys()))
        self._unset = [constant for constant in plan.constants if not constant.holds()]
        # Before a plan's first install, what is unset or pending has not drifted: it has yet to be written.
        unset, pending = ([c.owner for c in self._unset], sorted(self._pending)) if self._settled else ([], [])
        return list(dict.fromkeys([*frozen, *loaded, *unloaded, *unset, *plan.badly_packed()])) or pending

    def refresh(self, change: Change) -> None:
        plan, self._changed = self.plan, None
        changed = set(change.names)
        changed |= {alias for alias, name in self._schema.ties.items() if name in changed}
        changed |= {name for head, name in plan.landing.tied.items() if head in changed}
        changed &= plan.landing.published
        due = {plan.group_of[name] for name in (changed | self._pending) & plan.group_of.keys()}
        saved = cache(self.mapping.saved)
        if change.version is None:
            due = {group for group in due if not group.reason} | self._given
            self._go_back(due)
        else:
            self._undo += [(constant, constant.read().clone()) for constant in self._unset]
            for constant in self._unset:
                constant.write(constant.bits)
        self._restore(self._pending & plan.frozen, saved)
        owners = {copy.owner for name in changed for copy in plan.landing.copies_of.get(name, ())}
        if change.version is not None:
            self._check_scales(owners - {owner for group in plan.mirrored for owner in group.owners})
        plan.pack()
        self._runtime_copies.before_refresh(tensor for tensor in map(plan.tensor, owners) if tensor is not None)
        self._unloaded.before_refresh(plan.unloaded())
        self._load([group for group in plan.groups if group in due], saved)
        self._runtime_copies.update_exact_copies()
        self._host.rederive(plan.plain_modules)
        self._loaded |= digests(plan.results(due))
        self._warn()
        self._changed = None if change.version is None else changed

    def _check_scales(self, written: set[str]) -> None:
        """An engine that rounds FP8 scales to powers of two changes nothing only while they already are."""
        mapping, plan = self.mapping, self.plan
        others = {owner for owner in written & mapping.powers_of_two if not are_powers_of_two(plan.written(owner))}
        mapping.powers_of_two -= others
        if rounded := sorted(filter(mapping.rounds_scales, others)):
            for owner in rounded:
                mapping.distrust(owner)
                mapping.repacked[owner] = "it requantises FP8 weights whose scales are not powers of two"
            plan.outdated = True
            raise InstallError(
                f"The engine would requantise {listed(map(repr, rounded), 3)}, which are not powers of two. The next "
                "install goes through a mirror. To stay in place, begin a history with capture.scales=power_of_two"
            )

    def rehearse(self) -> None:
        """Derive again what the engine derives. From the same weights, that gives the same."""
        self._host.rederive(self.plan.plain_modules)

    def settle(self) -> None:
        """The install has ended, done or undone. Switch to in-place writes wherever a load has verified the mapping."""
        changed, self._given, self._undo, self._changed = self._changed, set(), [], None
        if changed is None:
            return
        self._overwritten |= changed
        self._unset, self._settled = [], True
        self.mirror.blank.clear()
        if self._newly_verified:
            self.prepare(self._schema)

    def _go_back(self, due: Collection[Group]) -> None:
        if lost := self.mirror.blank & {name for group in due for name in group.names}:
            raise InstallError(f"The mirror never had the engine's first {listed(sorted(lost), 3)} to put back")
        for constant, before in reversed(self._undo):
            constant.write(before)

    def _restore(self, names: Collection[str], saved: Saved) -> None:
        """Copy frozen tensors back from the engine's checkpoint, which is right only if their digests come back."""
        landing = self.plan.landing
        for name in names:
            for copy in landing.copies_of[name]:
                values = copy.box.of(self._from_checkpoint(name, saved)).to(landing.trace.layouts[copy.owner].dtype)
                copy.write(self.plan.written(copy.owner), values)
        if wrong := differing(self._frozen, {name: self.plan.views(name) for name in names}):
            raise _unrestorable(wrong)
        self._pending -= set(names)

    def _from_checkpoint(self, name: str, saved: Saved) -> torch.Tensor:
        tensor = saved().get(name)
        if tensor is None or tensor.shape != self.plan.landing.kinds[name].shape or name in self._overwritten:
            raise _unrestorable([name])
        return tensor

    def _pieces(self, name: str, saved: Saved) -> Pieces:
        landing = self.plan.landing
        if name in self.mirror.pieces:
            return self.mirror.pieces[name]
        if self.plan.group_of[name].reason:  # the version has none of its group
            pieces = {box: box.of(self._from_checkpoint(name, saved)) for box in landing.boxes.get(name, ())}
            found = digests({name: list(pieces.values())})[name]
            if self._sources.setdefault(name, found) != found:
                raise _unrestorable([name])
            return pieces
        return {copy.box: copy.view(self.plan.written(copy.owner)) for copy in landing.copies_of.get(name, ())}

    def _load(self, groups: Sequence[Group], saved: Saved) -> None:
        names = [name for group in groups for name in sorted(group.names)]
        pieces = {name: self._pieces(name, saved) for name in names}

        def weights() -> Iterator[tuple[str, torch.Tensor]]:
            return ((name, assembled(self.plan.landing.kinds[name], pieces[name])) for name in names)

        if names:
            self._given.update(groups)
            self._pending.update(names)
            self._host.reload(weights(), [module for group in groups for module in group.modules])
            for group in groups:
                self._judge(group, pieces)
            self._pending.difference_update(names)

    def _judge(self, group: Group, given: Mapping[str, Pieces]) -> None:
        """Compare the unverified owners with what was just loaded, to learn whether post-processing changes them."""
        mapping, landing = self.mapping, self.plan.landing

        def loaded(name: str, box: Box) -> torch.Tensor:
            pieces = given[name]  # a name's pieces are its boxes, or else the whole of it
            return pieces[box] if box in pieces else box.of(*pieces.values())

        live = {owner: tensor for owner in group.unverified if (tensor := self.plan.tensor(owner)) is not None}
        for owner in live.keys() - mapping.repacked.keys():
            if name := mapping.compare(owner, landing.copies_into[owner], live, landing.trace, loaded):
                mapping.repacked[owner] = f"it changes {name!r} after loading"
            elif mapping.was_shuffled(owner, live):
                mapping.distrust(owner)
                raise InstallError(f"The engine rearranged {owner!r} at its start, but its reload does not. Restart it")
            else:
                self._newly_verified = True

    def _warn(self) -> None:
        if stale := self._runtime_copies.after_refresh():
            self._note(
                f"The engine's {listed(map(repr, stale))} may be a copy of a weight, made at run time. It stayed the "
                "same when the weight changed, so the engine may be computing with old values."
            )
        if lost := self._unloaded.after_refresh(self.plan.unloaded()):
            self._note(f"The engine's {listed(map(repr, lost))} changed, and no checkpoint has a value to restore.")


def _unrestorable(names: Collection[str]) -> InstallError:
    return InstallError(
        f"The engine has lost {listed(map(repr, sorted(names)))}, which the version leaves out and which its "
        "checkpoint does not have as they were. Publish them too, or restart the engine"
    )


class LiveReader(Engine):
    """Offers every tensor that the loader only copies, and makes no mirror.

    It reads through learned layouts before they are trusted: a tensor that matches its digest shows them to be right.
    """

    def __init__(self, mappings: Sequence[ModelMapping]) -> None:
        self._mappings = mappings
        self._schema: Schema | None = None
        self._plans: list[Plan] = []
        self._inexact: set[str] | None = None  # float32 tensors that hold more than the version's bfloat16 can
        self._shards: Sequence[Shard] = ()

    def shards(self, schema: Schema) -> Sequence[Shard]:
        if schema != self._schema or any(plan.moved() or plan.badly_packed() for plan in self._plans):
            self._plans = [
                Plan(each, schema, partial(each.known_to_repack, saved=each.saved())) for each in self._mappings
            ]
            self._schema, self._inexact = schema, None
        inexact = {name for plan in self._plans for name, low in plan.lows if not low.holds()}
        inexact |= {c.name for plan in self._plans for o in plan.badly_packed() for c in plan.landing.copies_into[o]}
        if inexact != self._inexact:
            self._inexact = inexact
            every = (shard for plan in self._plans for shard in plan.landing.shards(plan.pieces))
            self._shards = [shard for shard in every if shard.name not in inexact]
        return self._shards

    def ignores(self, name: str) -> bool:
        return True
