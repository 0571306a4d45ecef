import pytest

from refit.pipeline.errors import MissingError
from tests.stages.stores.contract import StoreContract, keys


class TestCatalog(StoreContract):
    @pytest.fixture
    def store(self, control, run):
        return control.store(run)


def test_runs_do_not_see_each_others_objects(control, run):
    ours, theirs = control.store(run), control.store(run + "/other")
    ours.put("log/1", [b"ours"])
    with pytest.raises(MissingError):
        theirs.size("log/1")
    theirs.put("log/1", [b"theirs"])
    theirs.delete(["log/1"])
    assert (keys(theirs), ours.get("log/1", 9)) == ([], b"ours")


def test_more_than_a_thousand_objects_are_listed_and_deleted(control, run):
    store, names = control.store(run), [f"log/{number:04}" for number in range(1001)]
    for name in names:
        store.put(name, [b"x"])
    assert keys(store, "log/") == names
    store.delete(names)
    assert keys(store) == []
