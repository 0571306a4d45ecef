import pytest

from tests.pipeline.recovery.memory_store import MemoryStore
from tests.stages.stores.contract import StoreContract


class TestMemoryStore(StoreContract):
    @pytest.fixture
    def store(self):
        return MemoryStore()
