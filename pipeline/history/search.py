"""Finding the end of the log in a few rounds of parallel requests, however long the log is."""

from collections.abc import Callable, Collection, Sequence

_OUTWARD = (1, 2, 3, 4, 8, *(4**power for power in range(2, 11)))
_PARTS = 48  # into which a round cuts the stretch where the end must lie


def last_number(known: int, existing: Callable[[Sequence[int]], Collection[int]]) -> int:
    """The highest entry's number, given one that exists. `existing` tells which of some numbers do, in one round.

    Every round also tries a few numbers past the supposed end, so that a lost entry does not pass for it.
    """
    absent = None  # the lowest number above `known` that was not found
    while absent != known + 1:
        if absent is None:
            tried = [known + distance for distance in _OUTWARD]
        else:
            tried = [*range(known + 1, absent, -(-(absent - known) // _PARTS)), *range(absent, absent + 4)]
        known = max(existing(tried), default=known)
        absent = min((number for number in tried if number > known), default=None)
    return known
