"""Names that are one piece of memory, and the usual case of that: a head that is tied to the embedding."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from operator import itemgetter

import torch

from refit.pipeline.geometry.shard import Shard

HEAD = "lm_head.weight"
EMBEDDINGS = ("embed_tokens.weight", "wte.weight", "word_embeddings.weight")  # how an embedding's name ends


def is_tied_by_config(alias: str, name: str) -> bool:
    """Whether a loader makes this tie again by itself, given `tie_word_embeddings`."""
    return re.search("emb|lm_head|wte", alias + name) is not None


def find_ties(shards: Sequence[Shard], aliases: Collection[str] = ()) -> dict[str, str]:
    """Each name whose shards are exactly another's, with that other.

    The name that stays is the first that loaders expect in a checkpoint: not one of `aliases`, and not a head.
    The tensors must all be alive and unchanged, which is not so for an iterator's.
    """
    addresses = list(map(torch.Tensor.data_ptr, map(itemgetter(1), shards)))
    if len(set(addresses)) == len(addresses):
        return {}
    shared = {address for address, count in Counter(addresses).items() if count > 1}
    places: dict[str, list[object]] = {
        shard.name: [] for shard, address in zip(shards, addresses, strict=True) if address in shared
    }
    for name, tensor, *box in (shard for shard in shards if shard[0] in places):
        memory = (tensor.data_ptr(), tensor.device, tensor.dtype, tensor.shape, tensor.stride())
        places[name].append((*memory, *box) if tensor.numel() else name)
    kept: dict[object, str] = {}
    ties = {}
    for name in sorted(places, key=lambda name: (name in aliases, "lm_head" in name)):
        place = tuple(places[name])
        if len(set(place)) == len(place) and kept.setdefault(place, name) != name:  # a repeated name is an error
            ties[name] = kept[place]
    return ties
