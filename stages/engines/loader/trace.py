"""Ask an engine's own loader where each checkpoint tensor lands, by running it on stand-ins and writing nothing.

A trace speaks of names, which are the checkpoint's tensors, and of owners, which are the model's.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from refit.stages.engines.loader.copies import Kind
from refit.stages.engines.loader.host import Host
from refit.stages.engines.loader.recorder import Recorder, Trace
from refit.stages.engines.loader.twin import tensors_of, twin_of


def trace(host: Host, kinds: Mapping[str, Kind]) -> Trace:
    """What `load_weights` would do with tensors of these kinds. It is safe while the model serves."""
    twin = twin_of(host.model, host.unprocessed)
    recorder = Recorder(tensors_of(twin), tensors_of(host.model))
    stand_ins = {name: recorder.stand_in(name, kind) for name, kind in kinds.items()}

    def weights() -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in stand_ins.items():
            recorder.begin(name)
            yield name, tensor
        recorder.begin(None)

    try:
        with torch.no_grad(), _NoAddresses(), recorder:
            twin.load_weights(weights())  # type: ignore[operator]
    except Exception as error:
        at = f" at {recorder.current!r}" if recorder.current else ""
        return Trace(failure=f"its loader raised {type(error).__name__}{at}: {error!s:.300}", culprit=recorder.current)
    for path, module in twin.named_modules():
        held = {**vars(module), **module._parameters, **module._buffers}
        for name in held.keys() - {"_parameters", "_buffers", "_modules"}:
            for leaf in tree_leaves(held[name]) if isinstance(held[name], dict | list | tuple) else [held[name]]:
                if isinstance(leaf, torch.Tensor):
                    recorder.kept(f"{path}.{name}" if path else name, leaf)
    return recorder.finished()


class _NoAddresses(TorchFunctionMode):
    """A Triton kernel takes its tensors by address, past the recorder, and would follow a stand-in's null pointer."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.data_ptr and args[0].is_meta:
            raise NotImplementedError("it uses a tensor's address")
        return func(*args, **(kwargs or {}))
