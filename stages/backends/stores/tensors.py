"""Single tensors by key, on any store."""

import os
import uuid
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np
import safetensors
import safetensors.torch
import torch

from refit.pipeline.errors import ConfigError, IntegrityError, MissingError, StoreError, WeightsError
from refit.pipeline.geometry.tensors import DTYPES, dtype_name, listed
from refit.pipeline.memory.bits import viewed
from refit.pipeline.store import Store
from refit.stages.backends.weights.headers import torch_shape

_NAME = "tensor"  # inside each object, which is a safetensors file


class TensorStore(AbstractContextManager["TensorStore"]):
    """Tensors are immutable, as the store's objects are: remove one before putting other values under its key."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def put(self, key: str, tensor: torch.Tensor) -> None:
        if type(getattr(tensor, "data", None)) is not torch.Tensor or tensor.layout != torch.strided or tensor.is_meta:
            raise WeightsError(f"{key!r} must be a dense torch tensor with values; it is {type(tensor).__name__}.")
        if dtype_name(tensor.dtype, key) == "F4" and not tensor.dim():
            raise WeightsError(
                f"{key!r} is packed float4 with no dimension, which safetensors cannot hold. Give it one."
            )
        plain = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
        self._store.put(key, [safetensors.torch.save({_NAME: plain})])

    def get(self, key: str, device: str | torch.device = "cpu") -> torch.Tensor:
        data = self._store.get(key, self._store.size(key))
        try:
            stored = dict(safetensors.deserialize(data))[_NAME]  # `safetensors.torch.load` lacks the newer dtypes
            dtype, shape = DTYPES[stored["dtype"]], torch_shape(stored["dtype"], stored["shape"])
        except (safetensors.SafetensorError, KeyError, ValueError) as error:
            raise IntegrityError(f"{self._store.uri}/{key} is not a stored tensor ({error}).") from None
        return viewed(np.frombuffer(stored["data"], np.uint8), dtype, shape).to(device)

    def remove(self, key: str, force: bool = False) -> None:
        """`MissingError` if there is none. On Mooncake, `ConflictError` while it is leased, unless `force`."""
        if not force and hasattr(self._store, "remove"):
            self._store.remove(key)
        else:
            self._store.size(key)
            self._store.delete([key])

    def save(self, key: str, path: str | os.PathLike[str] | None = None) -> Path:
        """Write a safetensors file with the tensor under the name `key`; by default to `KEY.safetensors`."""
        tensor = self.get(key)
        file = Path(f"{key}.safetensors" if path is None else path).expanduser()
        unfinished = file.parent / f".{uuid.uuid4().hex}.tmp"
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            try:
                safetensors.torch.save_file({key: tensor}, unfinished)
                unfinished.replace(file)
            finally:
                unfinished.unlink(missing_ok=True)
        except (OSError, safetensors.SafetensorError) as error:
            raise StoreError(f"{key!r} could not be saved to {file}: {error}.") from None
        return file

    def load(self, path: str | os.PathLike[str], key: str | None = None, name: str | None = None) -> str:
        """Put a tensor of a safetensors file under `key`, by default its name in the file; returns the key.

        Of several tensors, `name` picks one, or else `key` does.
        """
        file = Path(path).expanduser()
        if not file.is_file():
            raise MissingError(f"There is no file {file}.")
        try:
            with safetensors.safe_open(file, "pt") as opened:
                names = opened.keys()
                name = name or (names[0] if len(names) == 1 else key)
                if name is None or name not in names:
                    found = listed(map(repr, names)) or "no tensor"
                    raise ConfigError(f"{file} holds {found}. Pick one of its tensors with name=, not {name!r}.")
                tensor = opened.get_tensor(name)
        except (OSError, safetensors.SafetensorError) as error:
            raise IntegrityError(f"{file} cannot be read as a safetensors file: {error}.") from None
        self.put(key or name, tensor)
        return key or name

    def close(self) -> None:
        self._store.close()

    def __exit__(self, *exception: object) -> None:
        self.close()
