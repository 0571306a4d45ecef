import resource
import runpy
import signal

import numpy as np
import pytest

from refit.pipeline.runtime.jit import kernel


@pytest.fixture
def fresh(tmp_path, monkeypatch):
    """Makes a kernel as a new process would, with its cache under `tmp_path`."""
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    (tmp_path / "loops.py").write_text("def double(number):\n    return 2 * number\n")
    return lambda: kernel(runpy.run_path(str(tmp_path / "loops.py"), run_name=__name__)["double"])


@pytest.mark.parametrize("files", ["*.nbi", "*.nbc"])
def test_a_cut_off_cache_is_compiled_again_and_replaced(fresh, tmp_path, files):
    fresh()(1)
    (path,) = tmp_path.rglob(files)
    path.write_bytes(path.read_bytes()[:40])
    assert fresh()(2) == 4
    again = fresh()
    assert again(3) == 6
    assert again.stats.cache_hits


def test_a_kernel_runs_when_its_cache_cannot_be_written(fresh, tmp_path):
    double, limits = fresh(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2048, limits[1]))  # room for the index, but not for the code
    try:
        result = double(2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert result == 4
    assert not list(tmp_path.rglob("*.nb?"))


@kernel
def _spin(turns):
    word = np.ones(1)
    for _ in range(turns):
        word[0] = np.sqrt(word[0] + 2)
    return word, word.copy()


def test_an_interrupt_during_a_kernel_comes_out_as_keyboard_interrupt():
    def interrupted():
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.005)
        while True:
            _spin(5_000_000)

    _spin(1)
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            interrupted()
    finally:
        signal.signal(signal.SIGVTALRM, before)
