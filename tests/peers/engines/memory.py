"""The peak of the host memory that Refit adds to a rank, with no sampling.

The rank's allocator is told to keep whatever is freed, so its anonymous memory after a call is the most that it held
during that call. That counts Python's objects, NumPy's arrays and torch's tensors, on every thread. It includes the
spare modules, but not what the engine's own post-processing of those takes for a moment, which is a GPU's memory.
"""

import ctypes
import functools
import gc
import json
import re
from pathlib import Path

import torch

# One heap for all threads and for Python's objects, in which the engine's start leaves no large holes.
ONE_HEAP = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_THRESHOLD_": "131072", "PYTHONMALLOC": "malloc"}
_LIBC = ctypes.CDLL(None)
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _PR_SET_THP_DISABLE = -1, -4, 41


def _resident():
    """A mapped checkpoint is page cache, and no part of this."""
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def _trimmed():
    _LIBC.malloc_trim(0)
    return _resident()


class Meter:
    """Lives in a rank that Refit has updated before, so that its code and kernels are loaded.

    It makes the rank forget all else, so that tracing the loader and learning the layouts are measured.
    """

    def __init__(self):
        from refit.stages.engines.servers.rank import ServerRank

        (rank,) = (each for each in gc.get_objects() if type(each) is ServerRank)
        rank.close()
        rank.engine.__init__(host := rank.engine.host)
        self.shard_bytes = sum(weight.nbytes for weight in host.model.parameters())
        assert _LIBC.mallopt(_M_TRIM_THRESHOLD, -1) and _LIBC.mallopt(_M_MMAP_MAX, 0)
        assert _LIBC.prctl(_PR_SET_THP_DISABLE, 1, 0, 0, 0) == 0  # a huge page would count 2 MiB for one byte
        self._post_process, host.post_process = host.post_process, self._unmeasured
        gc.collect()
        self._before = self._most = _trimmed()
        torch.ones(self.shard_bytes // 4, dtype=torch.uint8)
        assert self.peak() > 0.2, "a passing copy of a quarter of the shard must show"

    def _unmeasured(self, spare):
        self._most = max(self._most, _resident())
        self._post_process(spare)
        _trimmed()

    def peak(self):
        """Since the last call, as a share of the shard."""
        most, self._most = max(self._most, _resident()), _trimmed()
        return (most - self._before) / self.shard_bytes


_meter = functools.cache(Meter)


def peak(_worker=None):
    """The first call in a rank begins to measure."""
    return _meter().peak()


def add_to_sglang():
    """The action "memory" of /weights_checker gives every rank's `peak`."""
    from sglang.srt.managers import io_struct
    from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager as Manager

    check = Manager.check_weights

    def check_weights(manager, request):
        if request.action != "memory":
            return check(manager, request)
        peaks = [None] * torch.distributed.get_world_size()
        torch.distributed.all_gather_object(peaks, peak())
        return io_struct.CheckWeightsReqOutput(success=True, message=json.dumps(peaks))

    Manager.check_weights = check_weights


def follow(update, peaks):
    """Go through three versions and a rollback. `peaks` calls `peak` in every rank. Gives the most for each step."""
    peaks()
    found = []
    for version in ("v1", "v2", "v3", "v2"):
        report = update(version)
        assert report.in_place >= 0.99 and not report.repaired, report
        found.append(round(max(peaks()), 3))
    return found
