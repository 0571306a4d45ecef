"""What the kernels and the code that launches them agree on: modes, element types and the columns of a table."""

from typing import NamedTuple

import torch

BLOCK = 4096  # elements that one program walks
GROUP = 8  # elements that are loaded together, where a span's addresses allow it
WARPS = 8  # of each program, except that `gather` takes one, and so needs no barrier

RESOLVE, EXCHANGE, VERIFY, TAKE_BACK, RESTORE = range(5)  # the modes of `patch`

# A table has a row of int64 for each span. Steps are in bytes, and offsets count from the launch's `flat` address.
LIVE, DOWN, ACROSS = range(3)  # the first element's address, and the steps to the next row and the next column
COLUMNS, TOP, LEFT = range(3, 6)  # the span's width in elements, and its first row and column in the whole tensor
SCATTER_ROWS, SCATTER_COLUMNS = 6, 7  # of a scattered span: the addresses of its rows' and columns' offsets; else 0
POSITION = 8  # of its first element, in its chunk
COUNT, FIRST = 9, 10  # its elements (or its delta's changes), and the program that takes the first of those
FLAT = 11  # the offset of its elements in a flat array (or of the old values of its delta's changes)
MARK, CHUNK_START, CHUNK_STOP = range(12, 15)  # for a comparison: its first block in the batch, and its chunk's blocks
PLANES, PRESENT = 12, 13  # for `patch`: the offset of its delta's planes, and a bit for each that is not left out
HEIGHT, PITCH, WIDTH, OP = range(14, 18)  # its rows, their distance in the chunk, the bytes in an element, and the `Op`
ENTRY = 18

BITS, FLOAT32, BFLOAT16, FLOAT16 = range(4)
FLOATS = {torch.float32: FLOAT32, torch.bfloat16: BFLOAT16, torch.float16: FLOAT16}


class Form(NamedTuple):
    """How a kernel reads an element: as it is stored, or through a cast."""

    stored: torch.dtype
    published: torch.dtype


FORMS = [Form(kind, kind) for kind in (torch.uint8, torch.int16, torch.int32, torch.int64)]
FORMS += [Form(stored, published) for stored in FLOATS for published in FLOATS if stored != published]


def form_of(stored: torch.dtype, published: torch.dtype) -> int:
    """A place in `FORMS`, or -1 for a cast that is left to torch."""
    if stored == published:
        return stored.itemsize.bit_length() - 1
    return FORMS.index(Form(stored, published)) if stored in FLOATS and published in FLOATS else -1
