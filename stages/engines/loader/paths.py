"""Which tensors must pass through the engine's loader, and with which companions. All others are written in place."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import chain

import torch
from torch import nn

from refit.stages.engines.loader.copies import widens
from refit.stages.engines.loader.host import Host
from refit.stages.engines.loader.landing import Landing


@dataclass(eq=False)
class Group:
    """Tensors that the loader is given together whenever one of them changes."""

    names: set[str] = field(default_factory=set)
    owners: set[str] = field(default_factory=set)
    modules: list[nn.Module] = field(default_factory=list)  # post-processed after each load
    # Why the names need a mirror. With None they are written in place, and the loader only derives more from them.
    reason: str | None = None
    casts: set[str] = field(default_factory=set)  # the names that are published in a dtype that the engine narrows
    doubted: set[str] = field(default_factory=set)  # the owners that a load may yet show to be plain copies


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
    host: Host, landing: Landing, live: Mapping[str, torch.Tensor], doubt: Callable[[str], str | None]
) -> list[Group]:
    """`doubt(owner)` says why an owner is not known to stay as the loader left it, if it is not."""
    trace = landing.trace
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
        if reason := next(filter(None, map(host.transforms, around)), None) or _reshaped(owner, layout, live):
            sets.mirror(owner, reason, around, tree)
        elif owner in rewritten:
            sets.mirror(owner, rewritten[owner], tree.nearest(owner), tree)
        elif reason := doubt(owner):
            sets.mirror(owner, reason, around, tree)
            sets.by_owner[owner].doubted.add(owner)
        for name in {copy.name for copy in landing.copies_into.get(owner, ())} & landing.published:
            source, target = landing.kinds[name].dtype, trace.layouts[owner].dtype
            if source != target and not widens(source, target):
                sets.mirror(owner, f"its loader casts {name!r} from {source} to {target}", [], tree)
                sets.by_owner[owner].casts.add(name)
    groups = [g for g in dict.fromkeys(sets.by_owner.values()) if g.names and (g.reason or g.owners & derived)]
    for group in groups:
        inner = {child for module in group.modules for child in module.modules() if child is not module}
        group.modules = [module for module in group.modules if module not in inner]
    return groups


def _reshaped(owner: str, layout: torch.Tensor | None, live: Mapping[str, torch.Tensor]) -> str | None:
    """Say so if post-processing has left `owner` laid out otherwise than the loader saw it."""
    if layout is None:  # the loader makes it
        return None
    if (now := live.get(owner)) is not None and now.shape == layout.shape:
        strides = zip(now.shape, now.stride(), layout.stride(), strict=True)
        if all(n < 2 or a == b for n, a, b in strides) and (
            now.dtype == layout.dtype or widens(layout.dtype, now.dtype)
        ):
            return None
    return f"it repacks {owner!r} after loading"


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
            group.doubted |= other.doubted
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
