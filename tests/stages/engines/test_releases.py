"""Releases that lack the interfaces, as empty packages of those names."""

import importlib
import sys
from types import ModuleType

import pytest

from refit.pipeline.errors import ConfigError
from refit.stages.engines.servers import sglang, vllm


@pytest.fixture(autouse=True)
def old_releases(monkeypatch):
    for name in ("vllm", "sglang"):
        package = ModuleType(name)
        package.__version__ = "0.4.1"
        monkeypatch.setitem(sys.modules, name, package)


def test_an_old_vllm_still_starts_and_its_log_names_the_release(caplog):
    vllm.register()
    assert "cannot work with vLLM 0.4.1" in caplog.text


def test_choosing_the_back_end_in_an_old_vllm_names_both_releases():
    with pytest.raises(ConfigError, match=r"vLLM 0\.4\.1.*tested with vLLM 0\.33\.0 and 0\.36\.0"):
        importlib.import_module("refit.stages.engines.servers.vllm_trainer")


def test_an_old_sglang_is_named_at_start_up():
    with pytest.raises(ConfigError, match=r"SGLang 0\.4\.1.*tested with SGLang 0\.5\.23"):
        sglang.register()
