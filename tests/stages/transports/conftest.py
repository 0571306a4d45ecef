import pytest


@pytest.fixture
def tcp(monkeypatch):
    """Agents started from now on use TCP. Otherwise UCX copies between processes with no help from the source."""
    monkeypatch.setenv("UCX_TLS", "tcp,self")
