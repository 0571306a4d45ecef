"""The kernels as compiled for sm_90, on the emulator.

test_kernels.py runs these tests in a process of their own, because one that interprets kernels cannot compile them.
"""

import numpy as np
import pytest
import torch
import triton

from refit.pipeline.memory.fused import table, trial
from refit.pipeline.memory.fused.formats import FORMS, form_of
from refit.pipeline.memory.streams import Lane
from refit.stages.backends.weights import fp8
from tests.peers.devices import ptx
from tests.pipeline.memory.comparison import assert_gaps_are_stored_as_by_numba, assert_same_as_numba

BFLOAT16 = form_of(torch.bfloat16, torch.bfloat16)


@pytest.fixture(scope="module")
def driver():
    assert not table.kernels().INTERPRETED, "set TRITON_INTERPRET=0"
    triton.runtime.driver.set_active(driver := ptx.Driver())
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(table.kernels(), "INTERPRETED", True)  # so that the back end takes host tensors
        yield driver


def run(test, form):
    (lane := Lane(torch.device("cpu"), 0)).run(test, lane, form)


@pytest.mark.parametrize("form", range(len(FORMS)), ids=lambda form: "-".join(map(str, FORMS[form])))
def test_every_width_and_cast_passes_its_trial_against_torch(driver, form):
    run(trial.publishing, form)
    if FORMS[form].stored == FORMS[form].published:
        run(trial.installing, form)


@pytest.mark.parametrize("seed", [100, 101])
def test_a_random_run_gives_the_bits_digests_and_records_of_numba(driver, untried, tmp_path, seed):
    assert_same_as_numba(seed, tmp_path, "triton")


@pytest.mark.parametrize("device_bytes", [1 << 17, 1 << 28])
def test_gaps_are_stored_as_by_numba(driver, untried, tmp_path, device_bytes):
    assert_gaps_are_stored_as_by_numba(tmp_path, device_bytes=device_bytes)


def test_the_emulator_notices_a_missing_barrier(driver, monkeypatch):
    monkeypatch.setattr(ptx.Threads, "do_bar", lambda *_: None)
    with pytest.raises(ArithmeticError, match="digests are not torch's"):
        for _ in range(10):  # the order of the warps may hide it once
            run(trial.installing, BFLOAT16)


def test_the_emulator_notices_a_false_claim_of_alignment(driver, monkeypatch):
    samples = trial._samples

    def shifted(*arguments):
        for view, span in samples(*arguments):
            span[0, table.ADDRESS] += 2
            yield view, span

    monkeypatch.setattr(trial, "_samples", shifted)
    monkeypatch.setattr(table, "aligned", lambda spans, *_: np.ones(len(spans), bool))
    with pytest.raises(ptx.FaultError, match="misaligned"):
        run(trial.publishing, BFLOAT16)


@pytest.mark.parametrize("form", [BFLOAT16, form_of(torch.float32, torch.bfloat16)], ids=["bfloat16", "masters"])
def test_the_fp8_quantiser_passes_its_trial_against_torch(driver, form):
    run(fp8._trial, form)
