"""What the kernels and the code that launches them agree on: modes, element types and the columns of a table."""

from typing import NamedTuple

import torch

BLOCK = 4096  # elements that one program walks
GROUP = 8  # elements that are loaded together, where a span's addresses allow it
CHANGES = 1024  # changes that one program patches
WARPS = 8  # of each program, except that `gather` takes one, and so needs no barrier

DIGEST, READ, WRITE, COMPARE = range(4)  # the modes of `walk`
RESOLVE, EXCHANGE, VERIFY, TAKE_BACK, RESTORE = range(5)  # the modes of `patch`

# A table has a row of int64 for each span. Steps are in bytes, and offsets count from the launch's `flat` address.
LIVE, DOWN, ACROSS = range(3)  # the first element's address, and the steps to the next row and the next column
COLUMNS, TOP, LEFT = range(3, 6)  # the span's width in elements, and its first row and column in the whole tensor
COUNT, FIRST = 6, 7  # its elements (or changes), and the first of the programs that share them
FLAT = 8  # the offset of its elements in a flat array (or of its changes' values)
INDICES, WIDTH, OP = range(9, 12)  # for `patch`: the offset of its changes' indices, bytes in an element, and the `Op`
POSITION, MARK = 9, 10  # for a comparison: its offset in its chunk, and how many blocks the spans before it have
SCATTER_ROWS, SCATTER_COLUMNS = 12, 13  # of a scattered span: the addresses of its rows' and columns' offsets; else 0
ENTRY = 14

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
