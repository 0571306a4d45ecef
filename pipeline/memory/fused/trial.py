"""Choosing the Triton back end, and trying it against torch before it is trusted with any weights."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch

from refit.pipeline.errors import ConfigError, log
from refit.pipeline.geometry.tensors import ADDRESS, COL, COL_STEP, COLS, ROW, ROW_STEP, ROWS, STRIDE
from refit.pipeline.memory.bits import address_of, integers, to_host, to_torch
from refit.pipeline.memory.chunk import Delta, Op
from refit.pipeline.memory.digest import FOLD, collect, digest_matrix
from refit.pipeline.memory.fused import walks
from refit.pipeline.memory.fused.formats import FORMS, GROUP
from refit.pipeline.memory.fused.patches import Slab, pick
from refit.pipeline.memory.fused.table import Arena, batches, kernels
from refit.pipeline.memory.host import DIGEST, READ, WRITE
from refit.pipeline.memory.streams import PATIENCE_S, Lane
from refit.pipeline.runtime.spool import Spool
from refit.pipeline.runtime.threads import Turns

BACKENDS = ("auto", "numba", "torch", "triton")
_SHAPE, _CORNER = (3, 1384), (70_001, FOLD - 520)  # two blocks, with a row and a fold of the digest ending inside one
_ROOM = 1 << 20

Trial = Callable[[Lane, int], None]
_passed: set[tuple[Trial, torch.device, int]] = set()
_failed: set[torch.device] = set()
_TRYING = Turns(PATIENCE_S, "Triton")


def wants_triton(key: str, backend: str, device: torch.device) -> bool:
    """Whether the setting `key`, whose value is `backend`, asks for Triton on this device, and Triton is there."""
    if backend != "triton" and (backend != "auto" or device.type != "cuda"):  # ROCm's devices are called cuda too
        return False
    try:
        interpreted = kernels().INTERPRETED
    except Exception as error:
        if backend == "triton":
            raise ConfigError(f"{key}=triton needs the triton package, which did not load: {error!r}.") from error
        _give_way(device, f"it did not load ({error!r})")
        return False
    if device.type == ("cpu" if interpreted else "cuda"):  # the interpreter follows addresses on the host
        return True
    if backend == "triton":
        raise ConfigError(
            f"{key}=triton cannot reach tensors on {device}. It takes CUDA and ROCm tensors, or host tensors if "
            "TRITON_INTERPRET=1 was set before Triton was imported."
        )
    return False


def trusted(trial: Trial, device: torch.device, form: int) -> bool:
    """Whether the kernels for one form of element agree with torch on this device. The trial also compiles them."""
    return _TRYING.take(partial(_try, trial, device, form))


@torch.inference_mode(False)
def _try(trial: Trial, device: torch.device, form: int) -> bool:
    if device not in _failed and (trial, device, form) not in _passed:
        try:
            (lane := Lane(device, 0)).run(trial, lane, form)
            _passed.add((trial, device, form))
        except torch.OutOfMemoryError:
            log.warning("The torch back end is used on %s, which has no memory to try Triton's in.", device)
            return False
        except Exception as error:
            _give_way(device, f"its trial on {FORMS[form].stored} failed ({error!r})")
    return device not in _failed


def publishing(lane: Lane, form: int) -> None:
    """Digest, read and compare."""
    for view, span in _samples(lane.device, form):
        expected = integers(view.to(FORMS[form].published)).contiguous()
        new = _check_reads(lane, form, span, expected)
        positions = np.arange(0, len(new), 19, dtype=np.uint32)
        positions = positions[(positions < 1000) | (positions > 1500)]  # so that one gap takes two bytes
        old = new.copy()
        old[positions] += 2 * new[positions] + 1  # differences of all sizes and both signs, and never 0
        (batch,) = batches(span, np.array([form]), _ROOM, staged=True, flat=np.array([address_of(old)]))
        digests, (gathered,) = walks.compare(batch, Arena(lane, batch.nbytes), Spool(_ROOM))
        _same("digests", digests, _digest(expected))
        if gathered is None:
            raise ArithmeticError("it finds more changes than torch")
        delta, found = walks.changes_of([gathered], len(new), form, Spool(_ROOM))
        _same("changes", found, new[positions])
        _same("changes", delta.values, (new - old)[positions])
        _same("gaps", delta.positions, positions)


def installing(lane: Lane, form: int) -> None:
    """Digest, read and write whole spans; then resolve, write and undo single elements."""
    (grouped, its_span), single = _samples(lane.device, form)
    offsets = torch.cat([torch.arange(size) * step for size, step in zip(_SHAPE, its_span[0, ROW_STEP:], strict=True)])
    offsets = offsets.to(lane.device)
    rows, cols = offsets.data_ptr() - 8 * _CORNER[0], offsets.data_ptr() + 8 * (_SHAPE[0] - _CORNER[1])
    scattered = np.array([[*its_span[0, :ROW_STEP], 0, 0, rows, cols, GROUP]])  # the same elements, found by offsets
    for view, span in ((grouped, its_span), (grouped, scattered), single):
        old = _check_reads(lane, form, span, view)[::-1].copy()
        _same("digests", _visit(lane, form, span, WRITE, old), before := _digest(view))
        _same("writes", _flat(view), old)
        positions = np.arange(0, len(old), 3, dtype=np.uint32)
        delta = Delta(len(old), old[: len(positions)], positions, Op.ADD)
        slab = Slab([pick(span, delta)])
        delta.apply(new := old.copy())
        changes = slab.stage(Arena(lane, slab.nbytes), None)
        slab.apply()
        _same("writes", _flat(view), new)
        _same("digests", before + changes, _digest(view))
        slab.undo()
        _same("undone writes", _flat(view), old)


def _samples(device: torch.device, form: int) -> Iterator[tuple[torch.Tensor, np.ndarray]]:
    """A tensor that is read in groups, and one that is read by the element; each with its span."""
    stored, random = FORMS[form].stored, np.random.default_rng(form)  # torch's own generator is the trainer's
    for step in (1, 2):
        shape = (_SHAPE[0], step * _SHAPE[1] + 16)
        if stored.is_floating_point:  # of every size that a cast may round, flush or overflow
            whole = torch.from_numpy(random.normal(size=shape) * 2.0 ** random.integers(-30, 18, shape)).to(stored)
        else:
            whole = to_torch(random.integers(256, size=(shape[0], shape[1] * stored.itemsize), dtype=np.uint8))
        view = whole.view(stored).to(device)[:, 16::step]
        span = np.zeros((1, COL_STEP + 1), np.int64)
        span[0, [ROWS, COLS, ROW, COL, STRIDE, ADDRESS]] = *_SHAPE, *_CORNER, _SHAPE[1], view.data_ptr()
        span[0, [ROW_STEP, COL_STEP]] = [stride * stored.itemsize for stride in view.stride()]
        yield view, span


def _check_reads(lane: Lane, form: int, span: np.ndarray, expected: torch.Tensor) -> np.ndarray:
    found = np.zeros_like(right := _flat(expected))
    for mode in (DIGEST, READ):
        _same("digests", _visit(lane, form, span, mode, found), _digest(expected))
    _same("reads", found, right)
    return found


def _visit(lane: Lane, form: int, span: np.ndarray, mode: int, flat: np.ndarray) -> np.ndarray:
    return walks.visit(lane, batches(span, np.array([form]), _ROOM, staged=True), mode, flat)


def _flat(view: torch.Tensor) -> np.ndarray:
    return to_host(view.contiguous().view(-1))


def _digest(view: torch.Tensor) -> np.ndarray:
    return collect([digest_matrix(view, *_CORNER)])


def _same(what: str, found: np.ndarray | None, expected: np.ndarray) -> None:
    if found is None or not np.array_equal(found, expected):
        raise ArithmeticError(f"its {what} are not torch's")


def _give_way(device: torch.device, why: str) -> None:
    if device not in _failed:
        _failed.add(device)
        log.warning("The slower torch back end is used on %s in place of Triton's, because %s.", device, why)
