"""A server in this process: toy hosts behind real ranks, driven as if over HTTP."""

import json

import torch

from refit.stages.engines.servers.http import Server, UnreachableError
from refit.stages.engines.servers.rank import ServerRank
from tests.stages.engines.toy_server import Host, weights


class ToyServer(Server):
    NAME, MODES, SETUP = "toy", ("keep",), ""
    facts = None  # more fields of its ranks' answers

    def __init__(self, folder, replicas=1, url="127.0.0.1:1"):
        super().__init__(url)  # never contacted
        self.folder, self.replicas, self.lose, self.ranks = folder, replicas, [], []
        self.restart()

    def restart(self, dummy=False):
        self.close()
        self.hosts = [Host(self.folder, weights(0), dummy=dummy) for _ in range(self.replicas)]
        self.ranks = [ServerRank(host, torch.device("cpu"), dummy=dummy) for host in self.hosts]
        self.host, self.paused, self.sleeping, self.version, self.pauses = self.hosts[0], False, False, "default", 0

    def close(self):
        for rank in self.ranks:
            rank.close()

    def sleep(self):
        self.sleeping = True
        for rank, host in zip(self.ranks, self.hosts, strict=True):
            rank.sleep()
            for weight in host.model.parameters():
                weight.data.fill_(torch.nan)

    def wake(self):
        self.sleeping = False
        for rank in self.ranks:
            rank.wake()

    def answered(self, call):
        """The server has acted, but the answers to the calls in `lose` do not arrive."""
        if self.lose[:1] == [call]:
            raise UnreachableError(f"no answer to {self.lose.pop(0)}")

    def _ask(self, request, timeout_s):
        request = json.loads(request)
        facts = {"sleeping": self.sleeping, "paused": self.paused, "label": self.version} | (self.facts or {})
        answers = [rank.answer(request, replica=at, **facts) for at, rank in enumerate(self.ranks)]
        self.answered(request["command"])
        return json.loads(json.dumps(answers))

    def pause(self):
        self.paused, self.pauses = True, self.pauses + 1
        self.answered("pause")

    def label(self, version):
        self.version = version

    def resume(self):
        self.paused = False

    def serves(self, seed, version):
        return all(host.holds(weights(seed)) for host in self.hosts) and self.version == version and not self.paused
