import pytest

from refit.stages.backends.stores.directory import DirectoryStore
from tests.stages.stores.tensor_contract import TensorContract


class TestInADirectory(TensorContract):
    @pytest.fixture
    def store(self, tmp_path):
        return DirectoryStore(str(tmp_path / "store"), fsync=False)
