"""How each tensor of one version reaches one model: in place, or through the engine's loader."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain

import torch
from torch import nn

from refit.pipeline.errors import WeightsError
from refit.pipeline.geometry.tensors import Schema, Shard, listed
from refit.stages.engines.loader.box_mirror import check_scales
from refit.stages.engines.loader.copies import padding, widens
from refit.stages.engines.loader.host import Host
from refit.stages.engines.loader.landing import Landing
from refit.stages.engines.loader.layouts import Exponents, Moved, keeps_layout
from refit.stages.engines.loader.mapping import Live, ModelMapping, in_place
from refit.stages.engines.loader.watch import Constant, storage_of

MOST_CAST = 0.01  # the share of a version's bytes that may need a cast by the loader; more is a mistake in the set-up


@dataclass(eq=False)
class Group:
    """Tensors that the loader is given together whenever one of them changes."""

    names: set[str] = field(default_factory=set)
    owners: set[str] = field(default_factory=set)
    modules: list[nn.Module] = field(default_factory=list)  # post-processed after each load
    # Why the names need a mirror. With None they are written in place, and the loader only derives more from them.
    reason: str | None = None
    casts: set[str] = field(default_factory=set)  # the names that are published in a dtype that the engine narrows
    unverified: set[str] = field(default_factory=set)  # the owners that a load may yet show to be plain copies


class ModuleTree:
    """Which modules hold each owner, and which post-processed modules lie around those."""

    def __init__(self, host: Host, owners: Iterable[str], live: Mapping[str, torch.Tensor]) -> None:
        self._host = host
        self._paths: dict[nn.Module, list[str]] = {}
        self._modules = dict(host.model.named_modules(remove_duplicate=False))
        for path, module in self._modules.items():
            self._paths.setdefault(module, []).append(path)
        aliases: dict[int, list[str]] = {}
        for name, tensor in live.items():
            aliases.setdefault(id(tensor), []).append(name)
        self.holders: dict[str, list[nn.Module]] = {}
        self._held: dict[nn.Module, list[str]] = {}
        for owner in owners:
            paths = (name.rpartition(".")[0] for name in aliases.get(id(live.get(owner)), [owner]))
            self.holders[owner] = list(dict.fromkeys(self._modules[path] for path in paths if path in self._modules))
            for module in self.holders[owner]:
                self._held.setdefault(module, []).append(owner)

    def inside(self, module: nn.Module) -> list[str]:
        return [owner for child in module.modules() for owner in self._held.get(child, ())]

    def nearest(self, owner: str) -> list[nn.Module]:
        return list(filter(self._host.processes, self.holders[owner]))

    def around(self, owner: str) -> list[nn.Module]:
        """Every module whose post-processing could change `owner`."""
        paths = [path.split(".") for module in self.holders[owner] for path in self._paths[module]]
        prefixes = dict.fromkeys(".".join(parts[:end]) for parts in paths for end in range(len(parts) + 1))
        return list(filter(self._host.processes, map(self._modules.__getitem__, prefixes)))


def loader_groups(
    mapping: ModelMapping,
    landing: Landing,
    live: Mapping[str, torch.Tensor],
    why_unverified: Callable[[str], str | None],
) -> list[Group]:
    """`why_unverified(owner)` says why an owner is not known to stay as the loader left it, if it is not."""
    host, trace = mapping.host, landing.trace
    if trace.failure:
        return [Group(set(landing.kinds), set(), [host.model], trace.failure)]
    sets = _Sets()
    for name, owner in chain(((copy.name, copy.owner) for copy in trace.copies), trace.filled_with):
        sets.join([name], [owner])
    for owner, computed in trace.computed:
        sets.join([name for name, _ in computed.reads], [owner, *computed.owners])
    tree = ModuleTree(host, sets.by_owner, live)
    rewritten, derived = {}, set()
    for owner, computed in trace.computed:
        if computed.reads or owner in landing.copies_into:
            rewritten[owner] = computed.reason
        else:
            derived.add(owner)
    for owner in dict.fromkeys(chain(rewritten, landing.copies_into)):
        around, layout = tree.around(owner), trace.layouts.get(owner)
        explained = tree.holders[owner] if mapping.explains(owner, live) else []
        reason = next(filter(None, (host.transforms(module) for module in around if module not in explained)), None)
        if not explained and layout is not None and not (owner in live and keeps_layout(layout, live[owner])):
            reason = reason or f"it repacks {owner!r} after loading"
        if mapping.layouts.get(owner) and not (explained and sets.by_owner[owner].owners.isdisjoint(derived)):
            reason = reason or f"it rearranges {owner!r} after its loader has derived another tensor from it"
        if reason:
            sets.mirror(owner, reason, around, tree)
        elif owner in rewritten:
            sets.mirror(owner, rewritten[owner], tree.nearest(owner), tree)
        elif reason := why_unverified(owner):
            sets.mirror(owner, reason, around, tree)
            sets.by_owner[owner].unverified.add(owner)
        for name in {copy.name for copy in landing.copies_into.get(owner, ())} & landing.published:
            source, target = landing.kinds[name].dtype, trace.layouts[owner].dtype
            if source != target and (not widens(source, target) or mapping.layouts.get(owner)):
                sets.mirror(owner, f"its loader casts {name!r} from {source} to {target}", [], tree)
                sets.by_owner[owner].casts.add(name)
    # Whatever the loader is given arrives in its first layout, so a module that is rearranged must be processed again.
    rearranged = [owner for owner in landing.copies_into if mapping.layouts.get(owner)]
    for owner in rearranged:
        if reason := sets.by_owner[owner].reason:
            sets.mirror(owner, reason, tree.around(owner), tree)
    groups = [g for g in dict.fromkeys(sets.by_owner.values()) if g.names and (g.reason or g.owners & derived)]
    for group in groups:
        inner = {child for module in group.modules for child in module.modules() if child is not module}
        group.modules = [module for module in group.modules if module not in inner]
    return groups


class _Sets:
    """Names and owners, merged into groups as links between them are found."""

    def __init__(self) -> None:
        self.by_owner: dict[str, Group] = {}
        self._by_name: dict[str, Group] = {}
        self._reloaded: set[nn.Module] = set()

    def join(self, names: Collection[str], owners: Collection[str]) -> Group:
        known = filter(None, chain(map(self._by_name.get, names), map(self.by_owner.get, owners)))
        group, *others = sorted(dict.fromkeys(known), key=lambda each: -len(each.names)) or [Group()]
        for other in [*others, Group(set(names), set(owners))]:
            group.names |= other.names
            group.owners |= other.owners
            group.casts |= other.casts
            group.unverified |= other.unverified
            group.modules += other.modules
            group.reason = group.reason or other.reason
            self._by_name.update(dict.fromkeys(other.names, group))
            self.by_owner.update(dict.fromkeys(other.owners, group))
        return group

    def mirror(self, owner: str, reason: str, modules: list[nn.Module], tree: ModuleTree) -> None:
        """Send `owner` through the loader. Post-processing a module again needs all of its weights to be loaded."""
        self.by_owner[owner].reason = self.by_owner[owner].reason or reason
        waiting = list(modules)
        while waiting:
            module = waiting.pop()
            if module not in self._reloaded:
                self._reloaded.add(module)
                companions = tree.inside(module)
                self.join([], [owner, *companions]).modules.append(module)
                waiting += [holder for companion in companions for holder in tree.nearest(companion)]


class Plan:
    """Making a plan reads the model and writes nothing. `why_unverified` is asked about each owner."""

    def __init__(
        self, mapping: ModelMapping, schema: Schema, why_unverified: Callable[[str, Live], str | None]
    ) -> None:
        self._model = mapping.host.model
        live = mapping.live()  # not kept: post-processing replaces tensors, and the old ones must be free to go
        self.landing = landing = mapping.landing(schema, live)
        self.groups = loader_groups(mapping, landing, live, lambda owner: why_unverified(owner, live))
        self.group_of = {name: group for group in self.groups for name in group.names}
        self.reloaded_modules = [module for group in self.groups for module in group.modules]
        self.mirrored = [group for group in self.groups if group.reason and group.names & landing.published]
        plain = landing.copies_of.keys() - {name for name, group in self.group_of.items() if group.reason}
        self.frozen = plain - landing.published  # they lie in live memory as loaded, and the version leaves them out
        self._plain_owners = {copy.owner for name in plain for copy in landing.copies_of[name]}
        self._layouts = {owner: layout for owner in self._plain_owners if (layout := mapping.layouts.get(owner))}
        # Scales that the engine packs are patched and verified in a small tensor of ours, and packed from there.
        self._packings = {owner: layout for owner, layout in self._layouts.items() if isinstance(layout, Exponents)}
        self._unpacked = {owner: layout.unpack(live[owner]) for owner, layout in self._packings.items()}
        self.pieces, lows = in_place(landing, plain & landing.published, live | self._unpacked)
        repacked = {child for group in self.groups for module in group.modules for child in module.modules()}
        repacked |= {self._place(owner)[0] for owner in self._layouts}
        self.plain_modules = {self._place(owner)[0] for owner in landing.copies_into} - repacked
        self.lows = [(copy.name, Constant(copy.owner, low, 0)) for copy, low in lows]
        self.constants = [*(low for _, low in self.lows), *self._padding(live)]
        self._results = self._find_results()
        self._unloaded = self._find_unloaded(live, mapping.shared(live))
        self._places = [self._place(owner) for owner in self._plain_owners | {c.owner for c in self.constants}]
        self._addresses = self._locate()
        self.outdated = False  # set when the mapping no longer trusts all that this plan writes in place
        self._check(schema, mapping)

    def moved(self) -> bool:
        return self.outdated or self._addresses != self._locate()

    def written(self, owner: str) -> torch.Tensor:
        """The tensor that takes the writes in place for `owner`."""
        return self._unpacked[owner] if owner in self._unpacked else getattr(*self._place(owner))

    def badly_packed(self) -> list[str]:
        packings = self._packings.items()
        return [o for o, packing in packings if not packing.agree(self._unpacked[o], getattr(*self._place(o)))]

    def pack(self) -> None:
        for owner, packing in self._packings.items():
            live = getattr(*self._place(owner))
            live.data.copy_(packing.pack(self._unpacked[owner], live))

    def tensor(self, owner: str) -> torch.Tensor | None:
        value = getattr(*self._place(owner), None)
        return value if isinstance(value, torch.Tensor) else None

    def views(self, name: str) -> list[Shard]:
        """Where a name that needs no mirror lies, in the engine's dtype."""
        return [copy.shard(self.written(copy.owner)) for copy in self.landing.copies_of.get(name, ())]

    def results(self, groups: Collection[Group]) -> dict[str, list[torch.Tensor]]:
        """What the loader leaves in live memory when it is given these groups."""
        return {owner: self._listed(owner) for group in groups for owner in self.results_of(group)}

    def results_of(self, group: Group) -> set[str]:
        return self._results[group]

    def unloaded(self) -> dict[str, list[torch.Tensor]]:
        return {owner: self._listed(owner) for owner in self._unloaded}

    def check_cover(self) -> None:
        """With no checkpoint to give the rest, the version must reach every parameter."""
        trace = self.landing.trace
        owners = {*self.landing.copies_into, *trace.fills, *(owner for owner, _ in trace.computed)}
        filled = {id(self.tensor(owner)) for owner in owners}
        if missing := [repr(name) for name, parameter in self._model.named_parameters() if id(parameter) not in filled]:
            raise WeightsError(
                f"Neither the published version nor a local checkpoint fills the engine's {listed(missing)}. "
                "Nothing was written. Publish every tensor, or start the engine from a local checkpoint."
            )

    def _listed(self, owner: str) -> list[torch.Tensor]:
        return [] if (tensor := self.tensor(owner)) is None else [tensor]

    def _place(self, owner: str) -> tuple[torch.nn.Module, str]:
        path, _, name = owner.rpartition(".")
        return self._model.get_submodule(path), name

    def _locate(self) -> list[object]:
        tensors = (getattr(module, name, None) for module, name in self._places)
        return [tensor is not None and (tensor.data_ptr(), tensor.shape, tensor.dtype) for tensor in tensors]

    def _find_results(self) -> dict[Group, set[str]]:
        labels = {id(parameter): name for name, parameter in self._model.named_parameters()}
        return {
            group: (group.owners - self._plain_owners) | {labels[id(p)] for m in group.modules for p in m.parameters()}
            for group in self.groups
        }

    def _find_unloaded(self, live: Live, shared: Collection[str]) -> list[str]:
        """The parameters that no tensor is loaded into, such as MLA's second form of its projections."""
        known = chain(self._plain_owners, shared, self.landing.trace.fills, *map(self.results_of, self.groups))
        storages = {storage_of(live[owner]) for owner in known if owner in live}
        return [name for name, parameter in self._model.named_parameters() if storage_of(parameter) not in storages]

    def _padding(self, live: Live) -> Iterator[Constant]:
        trace, loaded = self.landing.trace, {owner for group in self.groups if group.reason for owner in group.owners}
        for owner in (self._plain_owners | trace.fills.keys()) - loaded:
            tensor, layout = live.get(owner), trace.layouts.get(owner)
            if tensor is None or layout is None or owner in self._packings or not tensor.is_contiguous():
                continue
            tensor, copies = tensor.detach().as_subclass(torch.Tensor), self.landing.copies_into.get(owner, ())
            value, found = trace.fills.get(owner), []
            if isinstance(moved := self._layouts.get(owner), Moved):
                found = [Constant(owner, view, value or 0, columns) for view, columns in moved.padding(copies, tensor)]
            elif tensor.shape == layout.shape:
                found = [Constant(owner, box.of(tensor), value or 0) for box in padding(tuple(tensor.shape), copies)]
            # Padding that the loader does not fill is only known if it was made as zeros.
            yield from (constant for constant in found if value is not None or constant.holds())

    def _check(self, schema: Schema, mapping: ModelMapping) -> None:
        landing, saved = self.landing, mapping.saved_kinds()
        held = landing.published & landing.boxes.keys()
        if not held and mapping.target is None:
            raise WeightsError(
                f"The engine's loader takes none of the published tensors ({listed(schema.names, 3)}). "
                "Check that trainer and engine load the same model."
            )
        check_scales(schema, held)
        cast = {name for group in self.groups for name in group.casts} | (held if landing.trace.failure else set())
        cast = {name for name in cast if name not in saved or saved[name].dtype != landing.kinds[name].dtype}
        if sum(schema.nbytes[schema.index[name]] for name in cast) > MOST_CAST * schema.total_bytes:
            unfit = listed(f"{name!r} is {landing.kinds[name].dtype}" for name in sorted(cast))
            raise WeightsError(
                f"The published tensors are not in the engine's dtypes: {unfit}. Nothing was written. Publish as the "
                "engine's checkpoint is stored (capture.dtype=, or capture=fp8)."
            )
