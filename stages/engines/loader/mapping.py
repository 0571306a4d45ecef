"""One model's traces, and the evidence that its tensors stay as its loader leaves them."""

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress

import torch

from refit.pipeline.errors import RefitError
from refit.pipeline.geometry.tensors import Schema
from refit.stages.backends.weights.checkpoints import open_checkpoint
from refit.stages.engines.loader.copies import Box, Copy, Kind, halves, same_bits, shuffled
from refit.stages.engines.loader.host import Host
from refit.stages.engines.loader.landing import Landing, grouped, land, only
from refit.stages.engines.loader.trace import Trace, tensors_of, trace
from refit.stages.engines.loader.watch import storage_of

Live = Mapping[str, torch.Tensor]
NOTHING = Schema((), (), ())


class ModelMapping:
    """A trace shows what the loader does, but not what post-processing then makes of it.

    So an owner is trusted only once its live memory has been seen to equal what was loaded into it: the engine's
    checkpoint, or a mirror. That holds for as long as the owner keeps its layout, whatever is written later.

    For a draft model, `target` is the host of the model that it drafts for.
    """

    def __init__(self, host: Host, target: Host | None = None) -> None:
        self.host, self.target = host, target
        self.repacked: dict[str, str] = {}  # owners that differed right after a load, with the reason
        self.shuffled: set[str] = set()  # owners that held the checkpoint's values, but in another order
        self.untraced: str | None = None  # a reason to use no trace
        self._plain: dict[str, object] = {}  # trusted owners, with their layouts
        self._own: tuple[dict[str, Kind], Trace, dict[str, list[Copy]]] | None = None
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
            kinds, own, _ = self._traced()
            follows = self.target is None or (self.target.checkpoint == self.host.checkpoint and not own.failure)
            own = Trace(failure=self.untraced) if self.untraced else own
            found = land(self.host, schema if follows else NOTHING, kinds, own, live)
            if self.target:  # with no trace, its loader could overwrite what it shares
                mine = Trace() if found.trace.failure else only(found.trace, found.kinds, self.shared(live))
                found = Landing(found.kinds, found.published, mine, found.transposed)
            self._last = (schema, self.untraced), found
        return self._last[1]

    def failure(self) -> str | None:
        return self._traced()[1].failure

    def trusts(self, owner: str, live: Live) -> bool:
        return owner in live and self._plain.get(owner) == layout_of(live[owner])

    def distrust(self, owner: str) -> None:
        self._plain.pop(owner, None)

    def known_to_repack(self, owner: str, live: Live) -> str | None:
        return self.repacked.get(owner)

    def doubt(self, owner: str, live: Live, saved: Live, remember: bool = False) -> str | None:
        """Why `owner` is not trusted, after comparing it with the engine's checkpoint if need be.

        With `remember`, it also looks for a shuffle, which costs another read.
        """
        if self.trusts(owner, live):
            return None
        if owner in self.repacked:
            return self.repacked[owner]
        kinds, own, copies_into = self._traced()
        copies = copies_into.get(owner, ())
        if not copies or any(c.name not in saved or saved[c.name].shape != kinds[c.name].shape for c in copies):
            return f"its checkpoint on this machine has nothing to check {owner!r} against"
        name = self.compare(owner, copies, live, own, lambda name, box: box.of(saved[name]))
        pairs = ((copy.view(live[owner]), copy.box.of(saved[copy.name])) for copy in copies)
        if name and remember and owner not in self.shuffled and shuffled(pairs):
            self.shuffled.add(owner)
        return name and f"its {name!r} differs from what its checkpoint holds"

    def compare(
        self, owner: str, copies: Iterable[Copy], live: Live, found: Trace, loaded: Callable[[str, Box], torch.Tensor]
    ) -> str | None:
        """Trust `owner` if it holds what `loaded` gives, or name a tensor that it does not hold."""
        for copy in copies:
            if not same_bits(copy.view(live[owner]), loaded(copy.name, copy.box).to(found.layouts[owner].dtype)):
                return copy.name
        self._plain[owner] = layout_of(live[owner])
        return None

    def _traced(self) -> tuple[dict[str, Kind], Trace, dict[str, list[Copy]]]:
        if self._own is None:
            kinds = {name: Kind(tensor.dtype, tuple(tensor.shape)) for name, tensor in self.saved().items()}
            found = trace(self.host, kinds) if kinds else Trace()
            self._own = kinds, found, grouped(found.copies, lambda copy: copy.owner)
        return self._own


def layout_of(tensor: torch.Tensor) -> object:
    return tensor.dtype, tensor.shape, tensor.stride()


def in_place(
    landing: Landing, names: Collection[str], live: Live
) -> tuple[list[tuple[str, Box, torch.Tensor]], list[tuple[Copy, torch.Tensor]]]:
    """Views of live memory in the version's dtypes, and the low halves of those that the engine has widened."""
    pieces, lows = [], []
    for copy in landing.trace.copies:
        if copy.name in names:
            view = copy.view(live[copy.owner])
            if view.dtype != landing.kinds[copy.name].dtype:
                low, view = halves(view)
                lows.append((copy, low))
            pieces.append((copy.name, copy.box, view))
    return pieces, lows
