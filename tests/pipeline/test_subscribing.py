import resource
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import refit
from refit.stages.install import merged
from tests.weights import assert_same_bits, blank, cloned, model, step


@pytest.fixture
def uri(tmp_path):
    return f"uri={tmp_path / 'run'}"


@pytest.fixture
def sender(uri):
    with refit.publisher(uri) as publisher:
        yield publisher


def test_a_subscriber_may_open_before_anything_is_published(uri, sender):
    with refit.subscriber(target := blank(model()), uri) as receiver:
        assert receiver.sync() is None and receiver.version is None and not receiver.wait(0)
        later = threading.Timer(0.1, lambda: [sender.publish(model(seed)) for seed in range(3)])
        later.start()
        assert receiver.sync("v2").version == receiver.version == "v2"
        later.join()
        assert_same_bits(target, model(1))
        assert receiver.wait(0) and receiver.sync().version == "v3"
        assert receiver.sync() is None and receiver.sync("v3") is None


def test_waiting_for_a_version_ends_at_the_deadline(uri, sender):
    sender.publish(model())
    with (
        refit.subscriber(model(), uri, "timeout_s=0.2") as receiver,
        pytest.raises(refit.DeadlineError, match=r"'v9'.*v1"),
    ):
        receiver.sync("v9")


def test_staging_writes_nothing_and_an_update_installs_once(uri, sender):
    sender.publish(model())
    with refit.subscriber(target := model(1), uri) as receiver:
        update = receiver.stage()
        assert (update.version, receiver.version) == ("v1", None)
        assert_same_bits(target, model(1))
        report = update.install()
        assert 0 < report.pause_seconds < report.seconds
        with pytest.raises(refit.ConflictError, match="already installed"):
            update.install()
    assert_same_bits(target, model())


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ({"left": torch.zeros(64, 32).bfloat16()}, "'left' is BF16 (64, 32) here and BF16 (64, 64) there"),
        ({"left": torch.zeros(64, 64).half()}, "'left' is F16 (64, 64) here"),
        ({"extra": torch.zeros(1)}, "'extra' is not in it"),
        ({"norm": None}, "'norm' has no place here"),
        ({"norm": torch.zeros(1).bfloat16().expand(64)}, "'norm' is an expanded view"),
        ({"norm": torch.zeros(64, dtype=torch.bfloat16, device="meta")}, "meta device"),
    ],
)
def test_a_model_that_does_not_fit_is_named_and_left_alone(uri, sender, change, phrase):
    sender.publish(model())
    target = {name: tensor for name, tensor in (model(1) | change).items() if tensor is not None}
    with pytest.raises(refit.WeightsError) as caught, refit.subscriber(target, uri) as receiver:
        receiver.sync()
    assert phrase in str(caught.value)
    assert torch.equal(target["embed"], model(1)["embed"])


def test_an_update_is_refused_once_its_base_has_moved(uri, sender):
    weights = model()
    sender.publish(weights)
    with refit.subscriber(target := cloned(weights), uri) as receiver:
        receiver.sync()
        sender.publish(step(weights))
        first, second = receiver.stage(), receiver.stage()
        first.install()
        with pytest.raises(refit.ConflictError, match="another update"):
            second.install()

        sender.publish(step(weights, seed=2))
        update = receiver.stage()
        target["left"] = target["left"].clone()
        with pytest.raises(refit.ConflictError, match="moved or replaced"):
            update.install()
        assert receiver.version == "v2" and receiver.sync().version == "v3"
    assert_same_bits(target, weights)


@pytest.mark.parametrize("back_end", ["numba", "torch"])
def test_weights_changed_between_stage_and_install_are_noticed(uri, sender, back_end):
    weights = model()
    sender.publish(weights)
    with refit.subscriber(target := cloned(weights), uri, f"install.backend={back_end}") as receiver:
        receiver.sync()
        sender.publish(step(weights))
        update = receiver.stage()
        target["left"].neg_()
        meddled = cloned(target)
        with pytest.raises(refit.ConflictError, match="changed between stage and install"):
            update.install()
        assert receiver.version is None
        assert_same_bits(target, meddled)
        assert receiver.sync().repaired == ("left",)
    assert_same_bits(target, weights)


def test_check_result_proves_in_the_pause_what_the_patch_does_not_touch(uri, sender):
    weights = model()
    sender.publish(weights)
    with refit.subscriber(target := cloned(weights), uri, "install.check_result=true") as receiver:
        receiver.sync()
        step({"left": weights["left"]})
        sender.publish(weights)
        update = receiver.stage()
        target["right"].neg_()
        with pytest.raises(refit.InstallError, match="'right'"):
            update.install()


def test_without_check_base_only_a_named_sync_of_the_held_version_finds_drift(uri, sender):
    weights = model()
    sender.publish(weights)
    with refit.subscriber(target := cloned(weights), uri, "install.check_base=false") as receiver:
        receiver.sync()
        target["right"].neg_()
        step({"left": weights["left"]})
        sender.publish(weights)
        assert receiver.sync().repaired == ()
        assert receiver.sync("v2").repaired == ("right",)
    assert_same_bits(target, weights)


@pytest.mark.parametrize("back_end", ["numba", "torch"])
def test_weights_made_in_inference_mode_and_parameters_that_need_gradients_are_written(uri, sender, back_end):
    weights = model()
    with torch.inference_mode():
        target = blank(weights)
    target["left"] = torch.nn.Parameter(torch.zeros_like(weights["left"]))
    with refit.subscriber(target, uri, f"install.backend={back_end}") as receiver:
        for _ in range(2):
            sender.publish(step(weights))
            receiver.sync()
    assert_same_bits(target, weights)


def test_an_update_staged_before_drift_was_noticed_is_refused(uri, sender):
    weights = model()
    sender.publish(weights)
    with refit.subscriber(target := cloned(weights), uri) as receiver:
        receiver.sync()
        step({"left": weights["left"]})
        sender.publish(weights)
        early = receiver.stage()
        target["right"].neg_()
        late = receiver.stage()
        with pytest.raises(refit.ConflictError):
            early.install()
        late.install()
    assert_same_bits(target, weights)


def test_weights_mapped_from_a_file_take_their_page_faults_before_the_pause(uri, sender, tmp_path):
    weights, pages = {"w": torch.zeros(8 << 20, dtype=torch.uint8)}, 2048
    (file := tmp_path / "weights").write_bytes(bytes(8 << 20))
    target = {"w": torch.from_file(str(file), shared=False, size=8 << 20, dtype=torch.uint8)}
    sender.publish(step(weights, 0.01))
    with refit.subscriber(target, uri, "workers=0") as receiver:
        update = receiver.stage()
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        update.install()
        assert resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before < pages / 4
    assert_same_bits(target, weights)
    assert not any(file.read_bytes())


def test_memory_that_moved_behind_an_engines_back_is_found_again(uri, sender):
    parameter = torch.nn.Parameter(torch.zeros(8, 8))

    class Forgetful(refit.Engine):
        own = (refit.Shard("w", parameter),)

        def shards(self, schema):
            return self.own

    with refit.subscriber(Forgetful(), uri) as receiver:
        for value in (1.0, 2.0):
            sender.publish({"w": torch.full((8, 8), value)})
            receiver.sync()
            assert parameter.eq(value).all()
            parameter.data = parameter.data.clone()


def test_a_tensor_whose_storage_was_freed_is_named_on_both_sides(uri, sender):
    sender.publish(weights := model())
    weights["left"].untyped_storage().resize_(0)
    with pytest.raises(refit.WeightsError, match="'left' has no memory"):
        sender.publish(weights)
    with refit.subscriber(weights, uri) as receiver, pytest.raises(refit.WeightsError, match="'left' has no memory"):
        receiver.sync()


def test_the_torch_back_end_takes_a_lone_strided_element_and_a_base_made_in_inference_mode(uri):
    weights, target = {"w": torch.ones(1, 1)}, {"w": torch.zeros(4, 4).t()[1:2, 2:3]}
    with refit.publisher(uri, "diff.base=device") as sender:
        with torch.inference_mode():
            sender.publish(weights)
        sender.publish(step(weights, 1))
    with refit.subscriber(target, uri, "install.backend=torch", "timeout_s=1e12") as receiver:
        receiver.sync()
    assert_same_bits(target, weights)


def test_a_generator_under_autocast_computes_with_the_new_weights(uri, sender):
    trainer, generator, inputs = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8), torch.ones(8)
    with refit.subscriber(generator, uri) as subscriber, torch.no_grad(), torch.autocast("cpu"):
        for _ in range(2):
            trainer.weight += 1
            sender.publish(trainer)
            subscriber.sync()
            assert torch.equal(generator(inputs), torch.nn.functional.linear(inputs, trainer.weight.data, trainer.bias))


@pytest.mark.parametrize("timeout_s", ["1", float("nan"), float("inf"), True])
def test_a_wait_takes_only_a_finite_number_of_seconds(uri, sender, timeout_s):
    with refit.subscriber(model(), uri) as subscriber:
        for side in (sender, subscriber):
            with pytest.raises(refit.ConfigError, match="finite number of seconds"):
                side.wait(timeout_s=timeout_s)


def test_a_follower_refuses_another_process_than_its_threads(uri, monkeypatch):
    with refit.subscriber(model(), uri) as subscriber, subscriber.follow() as follower:
        monkeypatch.setattr("os.getpid", lambda: -1)
        with pytest.raises(refit.ConfigError, match="fork"):
            follower.install()
        monkeypatch.undo()  # a forked process closes nothing, so the follower's thread would stay


@pytest.mark.parametrize("through", ["sync", "follower"])
@pytest.mark.parametrize("kept", [True, False])
def test_weights_in_new_memory_are_read_again_though_no_version_is_new(uri, sender, caplog, through, kept):
    sender.publish(trainer := torch.nn.Linear(8, 8))
    with refit.subscriber(module := torch.nn.Linear(8, 8), uri, "timeout_s=2") as receiver:
        refresh = receiver.sync if through == "sync" else receiver.follow(max_lag=0).install
        refresh()
        module.weight.data = module.weight.data.clone() if kept else torch.full_like(module.weight, 7)
        report = refresh()
        assert report is None if kept else report.repaired == ("weight",)
        assert receiver.version == "v1" and not caplog.messages
    assert_same_bits(module.state_dict(), trainer.state_dict())


@pytest.mark.parametrize("through", ["sync", "follower"])
def test_every_rank_reads_its_weights_again_when_one_finds_them_in_new_memory(uri, sender, through):
    sender.publish(trainer := torch.nn.Linear(8, 8))
    store = torch.distributed.HashStore()

    def generator(rank):
        module = torch.nn.Linear(8, 8)
        with refit.subscriber(module, uri, "timeout_s=4", group=refit.Group(store, rank, 2)) as receiver:
            refresh = receiver.sync if through == "sync" else receiver.follow(max_lag=0).install
            refresh()
            if rank:
                module.weight.data = torch.full_like(module.weight, 7)
            assert refresh().repaired == ("weight",) and receiver.version == "v1"
        assert_same_bits(module.state_dict(), trainer.state_dict())

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(generator, range(2)))


@pytest.mark.parametrize("news", [True, False])
def test_weights_in_new_memory_that_cannot_be_restored_claim_no_version(uri, sender, news):
    sender.publish(torch.nn.Linear(8, 8))
    with refit.subscriber(module := torch.nn.Linear(8, 8), uri) as receiver:
        receiver.sync()
        module.to("meta")
        if news:
            sender.publish(torch.nn.Linear(8, 8))
        with pytest.raises(refit.WeightsError, match="meta"):
            receiver.sync()
        assert receiver.version is None


def test_weights_that_are_marked_as_lost_are_restored_with_no_warning_of_drift(uri, sender, caplog):
    sender.publish(weights := model())
    with refit.subscriber(target := blank(weights), uri, "install.check_base=false") as receiver:
        receiver.sync()
        receiver.mark_weights_lost()
        assert receiver.version is None and receiver.sync() is None and receiver.version == "v1"
        receiver.mark_weights_lost()
        for name, zeros in blank(weights).items():
            target[name].copy_(zeros)
        sender.publish(weights := step(weights))
        assert receiver.sync().repaired and not caplog.messages
    assert_same_bits(target, weights)


@pytest.mark.parametrize("op", refit.Op)
def test_merged_deltas_do_what_they_do_in_turn_and_drop_differences_that_cancel(op):
    random = np.random.default_rng(0)
    for count in range(300):
        places = [
            np.flatnonzero(random.random(64) < random.random() ** 2).astype(np.uint32) for _ in range(count % 7 + 2)
        ]
        values = np.uint16([1, 2, 65535] + [0] * (op is refit.Op.SET))
        deltas = [refit.Delta(64, random.choice(values, len(at)), at, op) for at in places]
        in_turn, at_once = np.arange(64, dtype=np.uint16), np.arange(64, dtype=np.uint16)
        for delta in deltas:
            delta.apply(in_turn)
        (one := merged(deltas)).apply(at_once)
        assert np.array_equal(in_turn, at_once) and (np.diff(one.positions.astype(int)) > 0).all()
        assert op is refit.Op.SET or len(one.positions) == (in_turn != np.arange(64)).sum()
