"""PyPI's torchvision cannot load its C++ library beside a CPU torch. This declares the operators that it looks up."""

import torch

LIBRARY = torch.library.Library("torchvision", "FRAGMENT")
for operator in ("nms", "qnms"):
    LIBRARY.define(f"{operator}(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
