"""How each tensor of one version reaches one model, bound to the model's memory as it lies now."""

from collections.abc import Callable, Collection, Iterator
from itertools import chain

import torch

from refit.pipeline.errors import WeightsError
from refit.pipeline.geometry.schema import Schema, listed
from refit.stages.engines.loader.copies import padding
from refit.stages.engines.loader.mapping import Live, ModelMapping, in_place
from refit.stages.engines.loader.paths import Group, loader_groups
from refit.stages.engines.loader.watch import Constant, storage_of
from refit.stages.engines.mirror import check_scales

MOST_CAST = 0.01  # the share of a version's bytes that may need a cast by the loader; more is a mistake in the set-up


class Plan:
    """Making a plan reads the model and writes nothing. `doubt` says why an owner is not trusted, if it is not."""

    def __init__(self, mapping: ModelMapping, schema: Schema, doubt: Callable[[str, Live], str | None]) -> None:
        self._model = mapping.host.model
        live = mapping.live()  # not kept: post-processing replaces tensors, and the old ones must be free to go
        self.landing = landing = mapping.landing(schema, live)
        self.groups = loader_groups(mapping.host, landing, live, lambda owner: doubt(owner, live))
        self.group_of = {name: group for group in self.groups for name in group.names}
        self.mirrored = [group for group in self.groups if group.reason and group.names & landing.published]
        plain = landing.copies_of.keys() - {name for name, group in self.group_of.items() if group.reason}
        self.frozen = plain - landing.published  # they lie in live memory as loaded, and the version leaves them out
        self.pieces, lows = in_place(landing, plain & landing.published, live)
        self._plain_owners = {copy.owner for name in plain for copy in landing.copies_of[name]}
        repacked = {child for group in self.groups for module in group.modules for child in module.modules()}
        self.plain_modules = {self._place(owner)[0] for owner in self._plain_owners} - repacked
        self.lows = [(copy.name, Constant(copy.owner, low, 0)) for copy, low in lows]
        self.constants = [*(low for _, low in self.lows), *self._padding(live)]
        self._results = self._find_results()
        self._unloaded = self._find_unloaded(live, mapping.shared(live))
        self._places = [self._place(owner) for owner in self._plain_owners | {c.owner for c in self.constants}]
        self._addresses = self._locate()
        self._check(schema, mapping)

    def moved(self) -> bool:
        return self._addresses != self._locate()

    def tensor(self, owner: str) -> torch.Tensor | None:
        value = getattr(*self._place(owner), None)
        return value if isinstance(value, torch.Tensor) else None

    def views(self, name: str) -> list[torch.Tensor]:
        """Where a name that needs no mirror lies, in the engine's dtype."""
        return [copy.view(getattr(*self._place(copy.owner))) for copy in self.landing.copies_of.get(name, ())]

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
            if tensor is None or layout is None or tensor.shape != layout.shape or not tensor.is_contiguous():
                continue
            value = trace.fills.get(owner)
            for box in padding(tuple(tensor.shape), self.landing.copies_into.get(owner, ())):
                constant = Constant(owner, box.of(tensor.detach().as_subclass(torch.Tensor)), value or 0)
                if value is not None or constant.holds():  # other padding is only known if it was made as zeros
                    yield constant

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
