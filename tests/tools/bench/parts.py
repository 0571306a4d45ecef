"""The measurements of `make bench` that run on SeaweedFS. A part gives rows; a ratio never spans two parts."""

import secrets
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from safetensors.torch import save_file

from refit.pipeline.cli import workloads
from refit.pipeline.cli.bench import results
from refit.pipeline.cli.bench.runner import BenchRunner
from refit.pipeline.cli.bench.steps import scratch
from refit.pipeline.cli.bench.workload import Workload
from refit.pipeline.config.compose import compose
from refit.pipeline.runtime.pools import default_count
from refit.stages.control.server import Server
from tests.servers import BUCKET
from tests.tools.bench.alternatives import DistributedCheckpoint, ModelExpress, Safetensors
from tests.tools.bench.throttle import throttled

OURS = {
    "sparse_delta": [],
    "compact": ["encode=compact"],
    "xor_delta": ["graph=xor_delta"],
    "full": ["graph=full"],
}
LINK_BITS_PER_SECOND = 100e6


@dataclass(frozen=True)
class Parts:
    arena: BenchRunner
    endpoint: str
    workload: Workload = Workload(model="HuggingFaceTB/SmolLM2-135M-Instruct", sigma=2e-6)  # noqa: RUF009
    size: float = 269e6  # of the synthetic models
    steps: int | None = None
    overrides: Sequence[str] = ()

    def headline(self):
        """About 1% changed, beside ModelExpress."""
        return self._run("1%", self.workload, ["sparse_delta", "xor_delta", "ModelExpress"], 15)

    def checkpoints(self):
        """The same steps, beside whole checkpoints."""
        return self._run("1%", self.workload, ["sparse_delta", "full", Safetensors.name, DistributedCheckpoint.name], 5)

    def dense(self):
        """25% and 100% changed, against graph=full."""
        cases = {f"{share:.0%}": replace(self.workload, sigma=None, density=share) for share in (0.25, 1)}
        return [row for case, own in cases.items() for row in self._run(case, own, ["sparse_delta", "full"], 7)]

    def large(self):
        """A synthetic model, and one ten times its size."""
        self._run("primer", Workload(size=8e6, tensors=4), ["sparse_delta"], 1)
        cases = {f"{times}x": Workload(size=times * self.size, tensors=272) for times in (1, 10)}
        return [row for case, own in cases.items() for row in self._run(case, own, ["sparse_delta"], 5)]

    def small(self):
        """The same bytes in 64 tensors and in 20,000."""
        cases = {f"{tensors} tensors": Workload(size=self.size, tensors=tensors) for tensors in (64, 20_000)}
        return [row for case, own in cases.items() for row in self._run(case, own, ["sparse_delta"], 9)]

    def link(self):
        """encode=compact, with both sides behind a link of 100 Mbit/s."""
        with throttled(self.endpoint, LINK_BITS_PER_SECOND) as slow:
            names = ["sparse_delta", "compact", "ModelExpress"]
            return replace(self, endpoint=slow)._run("100 Mbit/s", self.workload, names, 9)

    def _run(self, case: str, workload: Workload, names: list[str], steps: int):
        facts = {}
        with ExitStack() as stack:
            seed = self._seed(stack, workload) if "ModelExpress" in names else None
            contenders = [self._contender(stack, name, seed) for name in names]
            rows = self.arena.run(workload, contenders, self.steps or steps, default_count())
        for own in contenders:
            facts[own.name] = {"config": results.described(own.config) if own.name in OURS else None}
        return [{"case": case, "workload": repr(workload)} | row | facts[row["contender"]] for row in rows]

    def _seed(self, stack: ExitStack, workload: Workload) -> Path:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="refit-seed-")))
        model = workload.model
        weights = workloads.checkpoint(model) if model else workloads.synthetic(workload.size, workload.tensors)
        save_file(weights, folder / "model.safetensors")
        return folder

    def _contender(self, stack: ExitStack, name: str, seed: Path | None):
        prefix = f"peer-{secrets.token_hex(4)}"
        if name in OURS:
            where = [f"uri=s3://{BUCKET}/bench", f"store.endpoint_url={self.endpoint}", f"seed={seed or 'null'}"]
            return stack.enter_context(scratch(name, compose([*where, *self.overrides, *OURS[name]])))
        if name == "ModelExpress":
            return ModelExpress(self.endpoint, prefix, stack.enter_context(Server()).address, seed)
        return {own.name: own for own in (Safetensors, DistributedCheckpoint)}[name](self.endpoint, prefix)
