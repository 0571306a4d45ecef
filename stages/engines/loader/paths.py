"""How each tensor of one version reaches one model: in place, or through the engine's loader."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, chain

import torch
from torch import nn

from refit.pipeline.errors import WeightsError
from refit.pipeline.geometry.tensors import Schema, Shard, listed
from refit.stages.engines.loader.evidence import Evidence, Live
from refit.stages.engines.loader.host import Host
from refit.stages.engines.loader.layouts import Exponents, Moved, keeps_layout
from refit.stages.engines.loader.mirror import check_scales
from refit.stages.engines.loader.trace import padding, tensors_of, widens
from refit.stages.engines.loader.watch import Constant, storage_of

MOST_CAST = 0.01  # the share of a version's bytes that may need a cast by the loader; more is a mistake in the set-up


@dataclass(eq=False)
class Reload:
    """Names that must be given to the loader together, with the owners that it then writes."""

    names: set[str] = field(default_factory=set)
    owners: set[str] = field(default_factory=set)
    modules: list[nn.Module] = field(default_factory=list)  # post-processed after each load
    reason: str | None = None  # why some names need a mirror; with None, the loader only derives more from them
    in_place: set[str] = field(default_factory=set)  # the others, which the loader is given from live memory

    @cached_property
    def mirrored(self) -> set[str]:
        return self.names - self.in_place

    @property
    def triggers(self) -> set[str]:
        """The names whose change makes it due."""
        return self.mirrored or self.names


class _Reloads:
    """Names and owners, merged into reloads as links between them are found."""

    def __init__(self, host: Host, live: Live, links: Iterable[tuple[Collection[str], Collection[str]]]) -> None:
        self.of_owner: dict[str, Reload] = {}
        self._of_name: dict[str, Reload] = {}
        for names, owners in links:
            self._join(names, owners)
        self._host, self._modules = host, dict(host.model.named_modules(remove_duplicate=False))
        aliases: dict[int, list[str]] = {}
        for name, tensor in live.items():
            aliases.setdefault(id(tensor), []).append(name)
        self._aliases = {owner: aliases.get(id(live.get(owner)), [owner]) for owner in self.of_owner}
        self._held: dict[nn.Module, list[str]] = {}
        for owner in self.of_owner:
            for module in self.holders(owner):
                self._held.setdefault(module, []).append(owner)
        self._reloaded: set[nn.Module] = set()

    def holders(self, owner: str) -> list[nn.Module]:
        paths = (name.rpartition(".")[0] for name in self._aliases[owner])
        return [self._modules[path] for path in paths if path in self._modules]

    def around(self, owner: str) -> list[nn.Module]:
        """Every module whose post-processing could change `owner`."""
        paths = (path for name in self._aliases[owner] for path in accumulate(name.split(".")[:-1], "{}.{}".format))
        modules = [self._modules[path] for path in ("", *paths) if path in self._modules]
        return list(filter(self._host.processes, modules))

    def mirror(self, owner: str, reason: str, modules: list[nn.Module]) -> None:
        """Send `owner` through the loader. Post-processing a module again needs all of its weights to be loaded."""
        self.of_owner[owner].reason = self.of_owner[owner].reason or reason
        waiting = list(modules)
        while waiting:
            module = waiting.pop()
            if self._host.processes(module) and module not in self._reloaded:
                self._reloaded.add(module)
                companions = [other for child in module.modules() for other in self._held.get(child, ())]
                self._join([], [owner, *companions]).modules.append(module)
                waiting += chain.from_iterable(map(self.holders, companions))

    def _join(self, names: Collection[str], owners: Collection[str]) -> Reload:
        known = filter(None, chain(map(self._of_name.get, names), map(self.of_owner.get, owners)))
        largest, *others = sorted(dict.fromkeys(known), key=lambda each: -len(each.names)) or [Reload()]
        for other in [*others, Reload(set(names), set(owners))]:
            largest.names |= other.names
            largest.owners |= other.owners
            largest.modules += other.modules
            largest.reason = largest.reason or other.reason
            self._of_name.update(dict.fromkeys(other.names, largest))
            self.of_owner.update(dict.fromkeys(other.owners, largest))
        return largest


class TensorPaths:
    """Choosing the paths reads the model and writes nothing.

    `why_unverified(owner, live)` says why an owner is not known to stay as the loader left it, if it is not.
    """

    def __init__(self, evidence: Evidence, schema: Schema, why_unverified: Callable[[str, Live], str | None]) -> None:
        self._evidence, self._model = evidence, evidence.host.model
        live = dict(tensors_of(self._model))  # not kept: a reload replaces tensors, and the old ones must be free to go
        self.trace = trace = evidence.trace_of(schema, live)
        self.unverified: set[str] = set()  # the owners that a load may yet show to be plain copies
        self._casts: set[str] = set()  # the names that are published in a dtype that the engine narrows
        self.reloads = self._find_reloads(live, why_unverified)
        self.triggered_by = {name: reload for reload in self.reloads for name in reload.triggers}
        self.reloaded_modules = [module for reload in self.reloads for module in reload.modules]
        self.mirrored = [reload for reload in self.reloads if reload.mirrored & trace.published]
        self.not_in_place = {name for reload in self.reloads for name in reload.mirrored}
        plain = trace.copies_of.keys() - self.not_in_place
        self.frozen = plain - trace.published  # they lie in live memory as loaded, and the version leaves them out
        # The tensor that takes the writes in place for each owner.
        self.written = {o: live[o].detach() for o in {copy.owner for name in plain for copy in trace.copies_of[name]}}
        layouts = {owner: layout for owner in self.written if (layout := evidence.layouts.get(owner))}
        # Scales that the engine packs are patched and verified in a small tensor of ours, and packed from there.
        self._packings = {owner: layout for owner, layout in layouts.items() if isinstance(layout, Exponents)}
        self.written |= {owner: layout.unpack(live[owner]) for owner, layout in self._packings.items()}
        self.shards: list[Shard] = []  # of what is written in place, in the version's dtypes
        self.lows: list[tuple[str, Constant]] = []  # the low halves of the names that the engine has widened
        for copy in (copy for copy in trace.copies if copy.name in plain and copy.name in trace.published):
            view = copy.view(self.written[copy.owner])
            if view.dtype != trace.kinds[copy.name].dtype:  # each float32 is two bfloat16 halves
                low, view = view.as_strided((*view.shape, 1), (*view.stride(), 1)).view(torch.bfloat16).unbind(-1)
                self.lows.append((copy.name, Constant(copy.owner, low, 0)))
            self.shards.append(trace.shard(copy.name, copy.box, view, copy.scatter))
        repacked = {child for module in self.reloaded_modules for child in module.modules()}
        repacked |= {self._place(owner)[0] for owner in layouts}
        self.plain_modules = {self._place(owner)[0] for owner in trace.copies_into} - repacked
        self.constants = [*(low for _, low in self.lows), *self._padding(live)]
        self._find_the_rest(live)
        self._places = [self._place(owner) for owner in self.written.keys() | {c.owner for c in self.constants}]
        self._addresses = self._locate()
        self._check(schema)

    def _find_reloads(self, live: Live, why_unverified: Callable[[str, Live], str | None]) -> list[Reload]:
        evidence, host, trace = self._evidence, self._evidence.host, self.trace
        if trace.failure:
            return [Reload(set(trace.kinds), set(), [host.model], trace.failure)]
        links = [([copy.name], [copy.owner]) for copy in trace.copies]
        links += [([name], [owner]) for name, owner in trace.filled_with]
        links += [([name for name, _ in each.reads], [owner, *each.owners]) for owner, each in trace.computed]
        found, sound = _Reloads(host, live, links), set()  # the owners that need no mirror on their own account
        rewritten = {owner: each.reason for owner, each in trace.computed if each.reads or owner in trace.copies_into}
        derived = {owner for owner, each in trace.computed if not each.reads and owner not in trace.copies_into}
        for owner in dict.fromkeys(chain(rewritten, trace.copies_into)):
            around, loaded, layout = found.around(owner), trace.owners.get(owner), evidence.layouts.get(owner)
            explained = found.holders(owner) if evidence.explains(owner, live) else []
            reason = next(filter(None, (host.transforms(module) for module in around if module not in explained)), None)
            if not explained and loaded is not None and not (owner in live and keeps_layout(loaded, live[owner])):
                reason = reason or f"it repacks {owner!r} after loading"
            if layout and not (explained and found.of_owner[owner].owners.isdisjoint(derived)):
                reason = reason or f"it rearranges {owner!r} after its loader has derived another tensor from it"
            if owner in evidence.scalars:
                found.mirror(owner, f"it computes new values from {owner!r}", found.holders(owner))
            elif reason:
                found.mirror(owner, reason, around)
            elif owner in rewritten:
                found.mirror(owner, rewritten[owner], found.holders(owner))
            elif reason := why_unverified(owner, live):
                found.mirror(owner, reason, around)
                self.unverified.add(owner)
            elif explained:
                sound.add(owner)
            for name in {copy.name for copy in trace.copies_into.get(owner, ())} & trace.published:
                source, target = trace.kinds[name].dtype, trace.owners[owner].dtype
                if source != target and (not widens(source, target) or layout):
                    found.mirror(owner, f"its loader casts {name!r} from {source} to {target}", [])
                    self._casts.add(name)
                    sound.discard(owner)
        # Whatever the loader is given arrives in its first layout, so a module that is rearranged is processed again.
        for owner in trace.copies_into:
            if evidence.layouts.get(owner) and (reason := found.of_owner[owner].reason):
                found.mirror(owner, reason, found.holders(owner) if owner in sound else found.around(owner))
        reloads = [r for r in dict.fromkeys(found.of_owner.values()) if r.names and (r.reason or r.owners & derived)]
        for reload in reloads:
            inner = {child for module in reload.modules for child in module.modules() if child is not module}
            reload.modules = [module for module in reload.modules if module not in inner]
            if not reload.reason:
                reload.in_place = reload.names
            elif reload.owners - sound <= evidence.scalars:  # a probe has shown that the rest does not depend on those
                reload.in_place = {copy.name for owner in reload.owners & sound for copy in trace.copies_into[owner]}
        return reloads

    def outdated(self) -> bool:
        """Whether some memory that is written in place has moved, or has turned out to need a mirror."""
        return self._addresses != self._locate() or not self.written.keys().isdisjoint(self._evidence.repacked)

    def badly_packed(self) -> list[str]:
        packings = self._packings.items()
        return [owner for owner, packing in packings if not packing.agree(self.written[owner], *self.live(owner))]

    def pack(self) -> None:
        for owner, packing in self._packings.items():
            (live,) = self.live(owner)
            live.data.copy_(packing.pack(self.written[owner], live))

    def live(self, owner: str) -> list[torch.Tensor]:
        """The model's tensor as it is now, or nothing if a reload has removed it."""
        value = getattr(*self._place(owner), None)
        return [value] if isinstance(value, torch.Tensor) else []

    def views(self, names: Iterable[str]) -> dict[str, list[Shard]]:
        """Where names that need no mirror lie, in the engine's dtype."""
        return {name: [c.shard(self.written[c.owner]) for c in self.trace.copies_of.get(name, ())] for name in names}

    def results(self, reloads: Iterable[Reload]) -> dict[str, list[torch.Tensor]]:
        return {owner: self.live(owner) for reload in reloads for owner in self.results_of[reload]}

    def unloaded(self) -> dict[str, list[torch.Tensor]]:
        return {owner: self.live(owner) for owner in self._unloaded}

    def check_cover(self) -> None:
        """With no checkpoint to give the rest, the version must reach every parameter."""
        owners = {*self.trace.copies_into, *self.trace.fills, *(owner for owner, _ in self.trace.computed)}
        filled = {id(tensor) for owner in owners for tensor in self.live(owner)}
        if missing := [repr(name) for name, parameter in self._model.named_parameters() if id(parameter) not in filled]:
            raise WeightsError(
                f"Neither the published version nor a local checkpoint fills the engine's {listed(missing)}. "
                "Nothing was written. Publish every tensor, or start the engine from a local checkpoint."
            )

    def _place(self, owner: str) -> tuple[nn.Module, str]:
        path, _, name = owner.rpartition(".")
        return self._model.get_submodule(path), name

    def _locate(self) -> list[object]:
        tensors = (getattr(module, name, None) for module, name in self._places)
        return [tensor is not None and (tensor.data_ptr(), tensor.shape, tensor.dtype) for tensor in tensors]

    def _find_the_rest(self, live: Live) -> None:
        """Of all that is not written in place: what each reload leaves, and the parameters that nothing is loaded into.

        MLA's second form of its projections is one of those.
        """
        labels = {id(parameter): name for name, parameter in self._model.named_parameters()}
        self.results_of: dict[Reload, set[str]] = {}
        for reload in self.reloads:
            parameters = {labels[id(parameter)] for module in reload.modules for parameter in module.parameters()}
            self.results_of[reload] = (reload.owners | parameters) - self.written.keys()
        known = chain(self.written, self._evidence.shared(live), self.trace.fills, *self.results_of.values())
        storages = {storage_of(live[owner]) for owner in known if owner in live}
        self._unloaded = [name for name in labels.values() if storage_of(live[name]) not in storages]

    def _padding(self, live: Live) -> Iterator[Constant]:
        trace, reloaded = self.trace, {owner for reload in self.reloads if reload.reason for owner in reload.owners}
        for owner in self.written.keys() | (trace.fills.keys() - reloaded):
            tensor, loaded = live.get(owner), trace.owners.get(owner)
            if tensor is None or loaded is None or owner in self._packings or not tensor.is_contiguous():
                continue
            tensor, copies = tensor.detach().as_subclass(torch.Tensor), trace.copies_into.get(owner, ())
            value, found = trace.fills.get(owner), []
            if isinstance(moved := self._evidence.layouts.get(owner), Moved):
                found = [Constant(owner, view, value or 0, (..., cols)) for view, cols in moved.padding(copies, tensor)]
            elif tensor.shape == loaded.shape:
                found = [Constant(owner, box.of(tensor), value or 0) for box in padding(tuple(tensor.shape), copies)]
            # Padding that the loader does not fill is only known if it was made as zeros.
            yield from (constant for constant in found if value is not None or constant.holds())

    def _check(self, schema: Schema) -> None:
        trace, saved = self.trace, self._evidence.saved_trace.kinds
        held = trace.published & trace.boxes.keys()
        if not held and self._evidence.target is None:
            raise WeightsError(
                f"The engine's loader takes none of the published tensors ({listed(schema.names, 3)}). "
                "Check that trainer and engine load the same model."
            )
        check_scales(schema, held)
        cast = held if trace.failure else self._casts
        cast = {name for name in cast if name not in saved or saved[name].dtype != trace.kinds[name].dtype}
        if sum(schema.nbytes[schema.index[name]] for name in cast) > MOST_CAST * schema.total_bytes:
            unfit = listed(f"{name!r} is {trace.kinds[name].dtype}" for name in sorted(cast))
            raise WeightsError(
                f"The published tensors are not in the engine's dtypes: {unfit}. Nothing was written. Publish as the "
                "engine's checkpoint is stored (capture.dtype=, or capture=fp8)."
            )
