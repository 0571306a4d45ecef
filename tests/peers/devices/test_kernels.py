"""The slower checks of the Triton kernels that need no GPU: under its interpreter, and through its compiler."""

import gc
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import refit
from refit.pipeline.memory.fused import trial
from refit.pipeline.memory.fused.formats import FLOATS, FORMS, GROUP
from refit.pipeline.memory.host import COMPARE, DIGEST, READ, WRITE
from refit.pipeline.memory.streams import Lane
from tests.interrupts import first_visits
from tests.pipeline.memory.comparison import assert_same_as_numba
from tests.pipeline.memory.counting import LAYOUTS, full_size_costs, in_numpy
from tests.pipeline.memory.simulated import SimulatedDevice
from tests.tools.install_sweep import Sweep
from tests.weights import raw

SEEDS = range(100, 104)  # the gpu tests run many more


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_run_gives_the_bits_digests_and_records_of_numba(device, untried, tmp_path, seed):
    assert_same_as_numba(seed, tmp_path, "triton")
    assert device.costs.launches


@pytest.mark.parametrize("form", range(len(FORMS)), ids=lambda form: "-".join(map(str, FORMS[form])))
def test_every_width_and_cast_passes_its_trial_against_torch(device, form):
    for own in [trial.publishing] + [trial.installing] * (FORMS[form].stored == FORMS[form].published):
        (lane := Lane(torch.device("cpu"), 0)).run(own, lane, form)
    assert device.costs.launches


@pytest.mark.parametrize("form", [form for form in FORMS if form.stored in FLOATS], ids=str)
def test_a_cast_rounds_as_torch_does_at_every_edge(device, untried, tmp_path, form):
    random = np.random.default_rng(0)
    if form.stored.itemsize == 2:  # both signs of every exponent, with infinities and NaNs
        bits = (np.arange(1024, dtype=np.uint16)[:, None] << 6 | np.array([0, 1, 32, 63], np.uint16)).view(np.int16)
    else:  # the same, with ties and their neighbours for both 16-bit types
        tails = np.array([0, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0x18000, 0x7FFFFF], np.uint32)
        bits = (
            (np.arange(512, dtype=np.uint32)[:, None] << 23 | np.append(tails, random.integers(1 << 23, size=6)))
            .astype(np.uint32)
            .view(np.int32)
        )
    weights = {"w": torch.from_numpy(bits).view(form.stored)}
    expected, target = weights["w"].to(form.published), {"w": torch.zeros(bits.shape, dtype=form.published)}
    overrides = ("diff.backend=triton", f"capture.dtype={form.published}", "capture.nonfinite=allow")
    with (
        refit.publisher(f"uri={tmp_path}", *overrides) as sender,
        refit.subscriber(target, f"uri={tmp_path}") as receiver,
    ):
        sender.publish(weights)
        receiver.sync()
    nan = expected.isnan()
    assert device.costs.launches and nan.any() and torch.equal(target["w"].isnan(), nan)
    assert torch.equal(raw(target["w"][~nan]), raw(expected[~nan]))


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_100", "gfx942"])
def test_the_kernels_compile_with_wide_loads(tmp_path, target):
    """Each mode, width and float type at least once. A variant is a mode, a place in `FORMS` and a group size."""
    variants = [(mode, 1, GROUP) for mode in (DIGEST, READ, WRITE, COMPARE)]
    variants += [(WRITE, 0, 1), (DIGEST, 2, GROUP), (READ, 3, GROUP), (COMPARE, 4, GROUP), (READ, 7, GROUP)]
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.peers.devices.compile_kernels", target, json.dumps(variants)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr[-3000:]
    made = json.loads(done.stdout.splitlines()[-1])
    assert all(own["bytes"] and own["shared_bytes"] <= 48 << 10 for own in (made["patch"], *made["walks"]))
    assert made["gather"]["bytes"] and not made["gather"]["barriers"]
    if target == "sm_90":
        comparing = [walk for walk, (mode, _, _) in zip(made["walks"], variants, strict=True) if mode == COMPARE]
        assert [0 < walk["barriers"] <= 6 and walk["shared_bytes"] <= 4 << 10 for walk in comparing] == [True] * 2
    assert [own["wide_loads"] > 0 for own in made["walks"]] == [group > 1 for _, _, group in variants]


def test_the_compiled_kernels_pass_on_an_emulator_of_their_ptx(tmp_path):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", Path(__file__).with_name("emulated.py")]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stdout[-6000:]


@pytest.mark.parametrize("base", ["host", "device"])
def test_a_step_of_smollm2_or_of_20000_tensors_takes_200_calls_and_10_waits(interpreted, tmp_path, base):
    few, many = (full_size_costs(shapes, base, tmp_path / name) for name, shapes in LAYOUTS.items())
    assert many.calls <= few.calls <= 200 and many.waits <= few.waits <= 10
    for costs in (few, many):
        assert costs.peak_bytes <= 256 << 20
        assert costs.crossed < (base == "host") + 0.16


@pytest.mark.parametrize("undo", [False, True], ids=["install", "undo"])
@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_an_interrupt_at_any_line_of_a_device_write_is_undone(
    interpreted, untried, monkeypatch, tmp_path, backend, undo
):
    device = SimulatedDevice(monkeypatch, in_numpy)
    writing = tuple(f"pipeline/memory/{name}.py" for name in ("device", "streams", "fused/patches", "fused/table"))
    with Sweep(tmp_path, undo, overrides=[f"install.backend={backend}"]) as sweep:
        lines = sweep.attempt()
        pause = next(at for at, line in enumerate(lines) if line.startswith("pipeline/subscribing/transaction"))
        places = [pause + at for at in first_visits(lines[pause:], writing)]
        assert len(places) > 40
        for at in places:
            sweep.attempt(KeyboardInterrupt, at)
            gc.collect(1)
    gc.collect()
    assert device.held_bytes == 0
