"""`sglang.launch_server`, without the CUDA-only libraries that it imports. Ranks import this module again."""

import importlib.abc
import importlib.machinery
import sys
import types

import torch

from tests.peers.engines.faults import failing

# PyPI's torchvision cannot load its C++ library beside a CPU torch; declare the operators that it looks up.
VISION = torch.library.Library("torchvision", "FRAGMENT")
for operator in ("nms", "qnms"):
    VISION.define(f"{operator}(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")


class Absent(types.ModuleType):
    """Its names import, and any call raises."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)

        def missing(*args, **kwargs):
            raise NotImplementedError(f"{self.__name__}.{name}")

        return missing


class KernelFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        if name.split(".")[0] == "sgl_kernel" and name != "sgl_kernel.scalar_type":
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return Absent(spec.name)

    def exec_module(self, module):
        pass


def add_fault():
    from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod as Method

    Method.process_weights_after_loading = failing(Method.process_weights_after_loading)


sys.meta_path.append(KernelFinder())
add_fault()

if __name__ == "__main__":
    from sglang.launch_server import load_plugins, prepare_server_args, run_server

    load_plugins()
    run_server(prepare_server_args(sys.argv[1:]))
