"""Bringing all of a tensor to its owner, for the formats that need that. Nothing else moves weights between ranks."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch

from refit.pipeline.errors import StoreError
from refit.pipeline.geometry.layout import Layout, cut
from refit.pipeline.geometry.placement import Placement
from refit.pipeline.geometry.tensors import CHUNK, COL, COLS, DTYPES, ROW, ROWS, TENSOR, Box, Shard, matrix
from refit.pipeline.memory.bits import Bits, to_host
from refit.pipeline.memory.chunker import Chunker
from refit.pipeline.runtime.group import Group


class Gather:
    """Tensors travel in rounds. In one, a rank receives at most `bucket_bytes`, or a single larger tensor."""

    def __init__(
        self, layout: Layout, claimed: Placement, boxes: Sequence[Box], group: Group, bucket_bytes: int
    ) -> None:
        self._schema, self._group = layout.schema, group
        self._gloo: Any = None
        schema = layout.schema
        self._rounds: list[list[tuple[int, int, np.ndarray]]] = [[]]  # tensor, owner, rows of (sender, rectangle)
        load: dict[int, int] = defaultdict(int)
        self.needed = False
        for tensor, size in enumerate(schema.nbytes.tolist()):
            if size:
                owner = int(layout.placement.tables[layout.placement.table_of[tensor]][0, 0])
                copies = claimed.holders[claimed.table_of[tensor]].items()
                senders = np.array([(owner if owner in ranks else ranks[0], *box) for box, ranks in copies])
                self.needed |= bool((senders[:, 0] != owner).any())
                if load[owner] and load[owner] + size > bucket_bytes:
                    self._rounds.append([])
                    load.clear()
                load[owner] += size
                self._rounds[-1].append((tensor, owner, senders))
        self.boxes: list[Box] = [  # what this rank has after the gather
            (schema.names[t], schema.dtypes[t], schema.shapes[t], (0,) * len(schema.shapes[t]), schema.shapes[t])
            for t in layout.placement.tiles(group.rank)[:, TENSOR].tolist()
        ]
        grid = cut(claimed.tiles(group.rank), schema.widths, layout.chunk_bytes, False)
        self._chunker = Chunker(schema, grid, boxes)
        self._pieces: dict[int, list[list[int]]] = defaultdict(list)  # of this rank's shards, by tensor
        for piece in grid.pieces.tolist():
            self._pieces[piece[TENSOR]].append(piece)

    def check(self, shards: Sequence[Shard]) -> None:
        """All ranks must have passed this with one step's shards before any starts to gather."""
        self._chunker.reader(shards)

    def disconnect(self) -> None:
        """Every rank calls this after a failed step, which may have left transfers half done on some."""
        self._gloo = None

    def __call__(self, shards: Sequence[Shard]) -> Iterator[list[Shard]]:
        """Every rank calls this together. It gives this rank's tensors, a round at a time."""
        read = self._chunker.reader(shards)
        try:
            self._gloo = self._gloo or self._group.bulk()
            for moves in self._rounds:
                yield self._round(moves, read)
        except RuntimeError as error:
            self._gloo = None
            raise StoreError(f"publish: gathering entire tensors from the other ranks failed: {error}") from error

    def _round(self, moves: list[tuple[int, int, np.ndarray]], read: Callable[[int], Bits]) -> list[Shard]:
        rank, schema, gloo = self._group.rank, self._schema, self._gloo
        transfers, arrivals, gathered = [], [], []
        for tensor, owner, senders in moves:
            width = int(schema.widths[tensor])
            if owner == rank:
                rows, cols = matrix(schema.shapes[tensor])
                entire = torch.empty(rows, cols * width, dtype=torch.uint8, device="cpu")
                typed = entire.view(DTYPES[schema.dtypes[tensor]]).view(schema.shapes[tensor])
                gathered.append(Shard(schema.names[tensor], typed))
            for sender, row, rows, col, cols in senders.tolist():
                if rank not in (sender, owner):
                    continue
                part = torch.empty(rows, cols * width, dtype=torch.uint8, device="cpu")  # gloo refuses fp8 and int16
                if sender == rank:
                    for piece in self._pieces[tensor]:
                        down, across = piece[ROW] - row, (piece[COL] - col) * width
                        if 0 <= down < rows and 0 <= across < cols * width:
                            bits = to_host(read(piece[CHUNK])).view(np.uint8).reshape(piece[ROWS], -1)
                            part.numpy()[down : down + piece[ROWS], across : across + piece[COLS] * width] = bits
                if sender != owner:
                    transfers.append(gloo.send([part], owner, 0) if sender == rank else gloo.recv([part], sender, 0))
                if owner == rank:
                    arrivals.append((entire[row : row + rows, col * width : (col + cols) * width], part))
        for transfer in transfers:
            transfer.wait(timedelta(seconds=self._group.timeout_s))
        for place, part in arrivals:
            place.copy_(part)
        return gathered
