"""An install stage that writes on the caller's thread, and undoes from a copy."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

import refit
from refit.stages.install import InPlaceInstall


@dataclass(eq=False, kw_only=True)
class _BackedUp(refit.Patch):
    backups: list[tuple[torch.Tensor, torch.Tensor]]  # each live tensor that will change, and a copy of it


class BackupInstall(InPlaceInstall):
    """Copies the tensors that will change while the engine still serves, so that an undo is a plain `copy_`."""

    def __call__(self, legs: Sequence[refit.Leg], request: refit.Request) -> refit.Patch:
        backups = [(shard.tensor, shard.tensor.detach().clone()) for shard in request.shards]
        return _BackedUp(**vars(super().__call__(legs, request)), backups=backups)

    def write_patch(self, patch: refit.Patch, request: refit.Request) -> None:
        for write in patch.writes:
            write.apply()

    def undo_patch(self, patch: refit.Patch, request: refit.Request) -> None:
        if not isinstance(patch, _BackedUp):  # there was nothing to change, or the route came with its own patch
            return super().undo_patch(patch, request)
        with torch.inference_mode():
            for live, backup in patch.backups:
                live.copy_(backup)
