"""When a whole copy of a version is due, so that a late joiner need not replay the whole history."""

from dataclasses import dataclass

from refit.pipeline.errors import ConfigError
from refit.pipeline.history.route import HOPS_IN_A_WHOLE
from refit.pipeline.publishing.tip import Tip
from refit.pipeline.runtime.checks import one_of, whole_number

_TRIVIAL_BYTES, _TRIVIAL_HOPS = 1 << 20, 16  # no replay this small and this short is worth a snapshot


@dataclass(frozen=True)
class Snapshots:
    mode: str = "beside"  # "beside" the deltas, in the background; "inline", as versions of the chain; or "never"
    every: int = HOPS_IN_A_WHOLE  # the longest chain, counting its whole version
    repair: bool = True  # whether to look for lost objects, and make a whole copy at once if there are any

    def __post_init__(self) -> None:
        one_of("snapshot.mode", self.mode, ("beside", "inline", "never"))
        whole_number("snapshot.every", self.every)
        if not isinstance(self.repair, bool):
            raise ConfigError(f"snapshot.repair is {self.repair!r}; it must be true or false.")

    def due_inline(self, tip: Tip) -> bool:
        return self.mode == "inline" and (tip.broken or tip.hops + 1 >= self.every)

    def due_beside(self, tip: Tip) -> bool:
        if self.mode != "beside" or tip.entry is None or not tip.hops:
            return False
        whole_bytes = tip.whole_bytes or tip.entry.total_bytes
        trivial = tip.replay_bytes <= _TRIVIAL_BYTES and tip.hops < _TRIVIAL_HOPS
        return tip.broken or tip.hops >= self.every or (tip.replay_bytes > whole_bytes and not trivial)
