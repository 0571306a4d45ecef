"""Boxes of checkpoint tensors, and the memory that holds them. Trainers and engines are described the same way."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch


class Shard(NamedTuple):
    """Says "`tensor` is this box of the checkpoint tensor `name`".

    The box has the shape of `tensor` and starts at `offset` in a tensor of shape `shape`; leave both out for a
    whole tensor. `tensor` is a plain tensor on any device with any strides, so a slice of a fused weight or a
    transposed view is a shard like any other. Several shards, on one rank or many, may make up one name.
    """

    name: str
    tensor: torch.Tensor
    shape: tuple[int, ...] | None = None
    offset: tuple[int, ...] | None = None
    dtype: torch.dtype | None = None  # publishing only: cast to this, a chunk at a time


@dataclass(frozen=True)
class Captured:
    """One rank's weights at one step.

    If `buckets` is a list or tuple, its tensors stay as they are until `stage` returns and are read in place.
    Any other iterable is read once, on the caller's thread, and each bucket is copied before the next is asked for.
    `ties` and `files` are read after the last bucket.
    """

    buckets: Iterable[Sequence[Shard]]
    ties: Mapping[str, str] = field(default_factory=dict)  # a name that is not sent -> the name with its bits
    files: Mapping[str, bytes] = field(default_factory=dict)  # config and tokenizer, by file name
    nonfinite: str = "warn"  # or refuse or allow: what to do about elements that have become NaN or infinite
