"""A read-only view of a rank's live weights, for comparing them with a version that something else has loaded."""

from collections.abc import Collection, Iterator, Sequence

from refit.pipeline.contracts.engine import Engine
from refit.pipeline.geometry.schema import Schema
from refit.pipeline.geometry.shard import Shard
from refit.stages.engines.loader.mapping import ModelMapping
from refit.stages.engines.loader.paths import ModuleTree
from refit.stages.engines.loader.plan import Plan


class LiveReader(Engine):
    """Offers every tensor that the loader only copies, and makes no mirror.

    The weights may have left the engine's checkpoint long ago, so that cannot show which of them post-processing has
    rearranged. A tensor that matches its digest shows this of itself; `transformed_among` judges the others.
    """

    def __init__(self, mappings: Sequence[ModelMapping]) -> None:
        self._mappings = mappings
        self._schema: Schema | None = None
        self._plans: list[Plan] = []
        self._inexact: set[str] | None = None  # float32 tensors that hold more than the version's bfloat16 can
        self._shards: Sequence[Shard] = ()

    def shards(self, schema: Schema) -> Sequence[Shard]:
        if schema != self._schema or any(plan.moved() for plan in self._plans):
            self._plans = [Plan(mapping, schema, mapping.known_to_repack) for mapping in self._mappings]
            self._schema, self._inexact = schema, None
        inexact = {name for plan in self._plans for name, low in plan.lows if not low.holds()}
        if inexact != self._inexact:
            self._inexact = inexact
            every = (shard for plan in self._plans for shard in plan.landing.shards(plan.pieces))
            self._shards = [shard for shard in every if shard.name not in inexact]
        return self._shards

    def ignores(self, name: str) -> bool:
        return True

    def transformed_among(self, differing: Collection[str]) -> Collection[str]:
        pairs = zip(self._mappings, self._plans, strict=True) if differing else ()
        return [name for mapping, plan in pairs for name in _suspects(mapping, plan, set(differing))]


def _suspects(mapping: ModelMapping, plan: Plan, differing: set[str]) -> Iterator[str]:
    """Post-processing treats the same parameter of like modules alike.

    So it is suspected where several such tensors differ, and not one equals the version or the engine's checkpoint.
    """
    live, saved, held = mapping.live(), mapping.saved(), {name for name, _, _ in plan.pieces}
    tree = ModuleTree(mapping.host, plan.landing.copies_into, live)
    families: dict[object, dict[str, str]] = {}
    for copy in plan.landing.trace.copies:
        if copy.name in held and (around := tree.around(copy.owner)):
            method = getattr(around[-1], "quant_method", around[-1])
            families.setdefault((type(method), copy.owner.rpartition(".")[2]), {})[copy.name] = copy.owner
    for owners in families.values():
        if (
            len(owners) > 1
            and differing >= owners.keys()
            and all(mapping.doubt(o, live, saved) for o in owners.values())
        ):
            yield from owners
