"""Port types of the safetensors formats that other tools read. With them, a graph of stages that misfit is refused."""

from dataclasses import dataclass

from refit.pipeline.memory.chunk import Delta, Record, Sums


class XorDelta(Delta):
    """A delta whose `op` is always `Op.XOR`."""


class TensorBytes(Record):
    """A record that, joined with the others of its tensor, is that tensor's entry in a safetensors file."""


@dataclass(frozen=True, eq=False)
class Adler32Sums(Sums):
    adler32: int = 1  # of the chunk's new bytes
