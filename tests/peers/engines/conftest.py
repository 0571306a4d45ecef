from itertools import product

IN_CI = [("vllm", "moe", 2), ("sglang", "moe", 2)]


def pytest_addoption(parser):
    parser.addoption("--matrix", action="store_true", help="every engine, model and size, with more cold starts")


def pytest_generate_tests(metafunc):
    whole = metafunc.config.getoption("--matrix", default=False)
    if "case" in metafunc.fixturenames:
        cases = list(product(["vllm", "sglang"], ["llama", "moe"], [1, 2])) if whole else IN_CI
        ids = ["{}-{}-tp{}".format(*case) for case in cases]
        if whole:  # a stage of its pipeline answers Refit in a way of its own
            cases, ids = [*cases, ("sglang", "moe", 1, ("--pp-size", "2"))], [*ids, "sglang-moe-pp2"]
        metafunc.parametrize("case", cases, ids=ids, scope="module")
    if "replicated" in metafunc.fixturenames:
        cases = [("vllm", "llama"), ("sglang", "llama")]
        cases += [("vllm", "moe"), ("vllm", "moe", "--enable-expert-parallel")] if whole else []
        metafunc.parametrize("replicated", cases, ids=["-".join(case) for case in cases], scope="module")


def pytest_collection_modifyitems(items, config):
    if not config.getoption("--matrix", default=False):
        items[:] = [item for item in items if not item.name.startswith("test_in_the_matrix")]
    items[:] = [item for item in items if not (item.name.startswith("test_only_vllm") and "[sglang" in item.name)]


def pytest_ignore_collect(collection_path, config):
    return (collection_path.name == "test_smollm.py" and not config.getoption("--matrix", default=False)) or None
