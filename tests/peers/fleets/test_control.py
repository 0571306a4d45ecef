"""A fleet with a control plane, over NIXL."""

import os
import signal

import refit
from refit.stages.backends.control.server import Server
from tests.pipeline.launch.workers import RowParallel, held_by, until, weights


def test_a_newcomer_reads_from_a_peer_and_nothing_waits_for_an_evicted_replica():
    with Server() as server:
        shared = ("graph=nixl", f"control.address={server.address}")
        with refit.fleet(RowParallel, *shared, "name=canary") as fleet:
            with refit.publisher(*shared) as publisher:
                publisher.publish(weights(1))
                fleet.refit().result()
            [newcomer] = fleet.add().result()  # the trainer has gone and there is no store: only the peer has v1
            served = fleet.slice(replica=1).call("held").result()[newcomer]
            assert (served.version, served.value) == ("v1", held_by(0, 1, 1))

            os.kill(fleet.pids["canary-0"][0], signal.SIGKILL)
            until(lambda: fleet.evicted)
            with refit.publisher(*shared) as publisher:
                publisher.publish(weights(2))
                fleet.refit().result()
                assert publisher.wait(timeout_s=60) == ["canary-1"]
