"""Functions of bytes that may raise only our errors, each with sound inputs to start from."""

import contextlib
from functools import cache

import numpy as np
import torch

import refit
from refit.stages.diff import SparseDiff, XorDiff
from refit.stages.encode import PlanesEncode, RawEncode, XorZstdEncode
from refit.stages.encode.compact import CompactEncode
from tests.pipeline.recovery.forgery import Forgery, packed, text
from tests.pipeline.recovery.world import World
from tests.weights import assert_same_bits, blank, cloned, noise, step

_DECODERS = (PlanesEncode(), XorZstdEncode(), RawEncode(), CompactEncode())
_DTYPES = (torch.uint8, torch.int16, torch.int32, torch.int64)
_SIZES = (1, 50, 4000)


@cache
def _base(dtype, size):
    return noise((size,), dtype, torch.Generator().manual_seed(0))


def record(data):
    """The first three bytes choose the decoder, the element's width, and the chunk."""
    if len(data) < 4:
        return
    decoder, size = _DECODERS[data[0] % len(_DECODERS)], _SIZES[data[2] % 128 % len(_SIZES)]
    bits = refit.Chunk.of(_base(_DTYPES[data[1] % len(_DTYPES)], size)).bits.copy()
    stored = np.frombuffer(bytearray(data[3:]), np.uint8)
    with contextlib.suppress(refit.IntegrityError):
        delta = decoder.decode(stored, size, bits.itemsize, None if data[2] >= 128 else lambda: bits)
        assert (delta.size, delta.values.dtype) == (size, bits.dtype)
        assert len(delta.values) == (size if delta.positions is None else len(delta.positions))
        if delta.positions is not None:
            assert (np.diff(delta.positions.astype(np.int64), prepend=-1, append=size) > 0).all()
        delta.apply(bits)


def records():
    for kind, dtype in enumerate(_DTYPES):
        for place, size in enumerate(_SIZES):
            base = refit.Chunk.of(old := _base(dtype, size))
            yield bytes([2, kind, 128 + place]) + base.bits.tobytes()[:400]
            for share in (0.08, 1):
                chunk = refit.Chunk.of(step({"w": old.clone()}, share)["w"])
                delta = SparseDiff()(chunk, base)
                made = [(0, PlanesEncode(method)(delta)) for method in ("zstd", "lz4", "none")]
                made += [(1, _DECODERS[1](XorDiff()(chunk, base))), (3, _DECODERS[3](delta, base))]
                yield from (bytes([number, kind, place]) + bytes(own.data) for number, own in made if own.nbytes < 2000)


@cache
def _history():
    world = World(weights={"a": _base(torch.int16, 48).view(6, 8).clone(), "b": _base(torch.int32, 5).clone()})
    world.advance(world.publisher(chunk_bytes=64), 2, share=0.3)
    return world


def document(data):
    """The first byte chooses the entry, the manifest or the layout of v1 or v2; the rest is its JSON."""
    if not data:
        return
    sound, kind = _history(), ("entry", "manifest", "layout")[data[0] // 2 % 3]
    with contextlib.closing(World(weights=sound.weights)) as world:
        world.objects.update(sound.objects, theirs=b"stays")
        forgery = Forgery(world.objects, 1 + data[0] % 2)
        forgery.save(**{kind: data[1:] if kind == "entry" else packed(data[1:])})
        for before in (blank(world.weights), sound.truth["v1"]):
            try:
                world.subscriber(live := cloned(before)).sync()
            except refit.RefitError as error:
                assert str(error).isprintable()
                assert_same_bits(live, before)
            else:
                assert_same_bits(live, sound.truth["v2"])
        with contextlib.suppress(refit.RefitError):
            world.publisher().publish(world.weights)
        with contextlib.suppress(refit.RefitError):
            world.clean(1)
        assert "theirs" in world.objects


def documents():
    for number in (0, 1):
        forgery = Forgery(dict(_history().objects), 1 + number)
        for kind, own in enumerate((forgery.entry, forgery.manifest, forgery.layout)):
            yield bytes([2 * kind + number]) + text(own)


TARGETS = {"record": (record, records), "document": (document, documents)}
