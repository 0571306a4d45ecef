"""The measurements of `make bench`. A part gives rows, and a ratio never spans two parts.

To add a part, write a function here and list it in `PARTS`. To show it in the docs, add a function to `FIGURES` in
figures.py, and a pair of markers to the page.
"""

import json
import os
import secrets
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

import pyarrow.parquet as pq
import torch
from safetensors.torch import save_file

from refit.pipeline.cli import workloads
from refit.pipeline.cli.bench import results
from refit.pipeline.cli.bench.sides import PlainTorch
from refit.pipeline.cli.bench.steps import BenchRunner, scratch
from refit.pipeline.cli.main import main as refit
from refit.pipeline.cli.workloads import Workload
from refit.pipeline.config.compose import compose
from refit.pipeline.launch.local import LocalLauncher
from refit.pipeline.runtime.threads import default_count
from refit.stages.backends.control.server import Server
from refit.stages.backends.weights.checkpoints import locate
from tests.peers.engines.servers import ENVIRONMENT, Vllm
from tests.servers import BUCKET, seaweedfs
from tests.tools.bench import audit as auditing
from tests.tools.bench import fanout as fanning_out
from tests.tools.bench import features as featuring
from tests.tools.bench import host_cpu, long_history
from tests.tools.bench import layouts as rearranging
from tests.tools.bench import quantised as quantising
from tests.tools.bench import replica as replicas
from tests.tools.bench.alternatives import DistributedCheckpoint, ModelExpress, Safetensors
from tests.tools.bench.throttle import throttled
from tests.tools.bench.verl_sparse import VerlSparse

OURS = {
    "sparse_delta": [],
    "compact": ["encode=compact"],
    "xor_delta": ["graph=xor_delta"],
    "full": ["graph=full"],
    "one thread": ["workers=1"],
    "device base": ["diff.base=device"],
}
SMOLLM = Workload(model="HuggingFaceTB/SmolLM2-135M-Instruct", sigma=2e-6)
LINK_BITS_PER_SECOND = 100e6


@dataclass
class Bench:
    """What the parts measure on. The server and the processes start at first use, and end with `stack`."""

    stack: ExitStack = field(default_factory=ExitStack)
    workload: Workload = SMOLLM
    size: float | None = None  # of the synthetic models, in place of each part's own
    steps: int | None = None
    device: str = "cpu"
    overrides: Sequence[str] = ()

    @cached_property
    def s3(self) -> str:
        return self.stack.enter_context(seaweedfs())

    @cached_property
    def runner(self) -> BenchRunner:
        return self.stack.enter_context(BenchRunner(self.stack.enter_context(LocalLauncher()), device=self.device))

    def run(self, case: str, workload: Workload, names: list[str], steps: int, endpoint: str | None) -> list[dict]:
        """The contenders take turns through S3 at `endpoint`, or through a folder if there is none."""
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="refit-bench-")))
            seed = _seed(folder, workload) if "ModelExpress" in names else None
            contenders = [self._contender(stack, name, endpoint, folder, seed) for name in names]
            rows = self.runner.run(workload, contenders, self.steps or steps, default_count())
        configs = {each.name: results.described(each.config) for each in contenders if each.name in OURS}
        print(f"\n{case}: {results.table_of_steps(rows)}", flush=True)
        facts = {"case": case, "workload": repr(workload)}
        return [facts | row | {"config": configs.get(row["contender"])} for row in rows]

    def _contender(self, stack: ExitStack, name: str, endpoint: str | None, folder: Path, seed: Path | None):
        prefix = f"peer-{secrets.token_hex(4)}"
        if name in OURS:
            where = [f"uri=s3://{BUCKET}/bench", f"store.endpoint_url={endpoint}"] if endpoint else []
            config = compose([*where, f"seed={seed or 'null'}", *self.overrides, *OURS[name]])
            return stack.enter_context(scratch(name, config))
        if name == "ModelExpress":
            return ModelExpress(endpoint, prefix, stack.enter_context(Server()).address, seed)
        if rival := {PlainTorch.name: PlainTorch, VerlSparse.name: VerlSparse}.get(name):
            return rival(folder, default_count())
        return {kind.name: kind for kind in (Safetensors, DistributedCheckpoint)}[name](endpoint, prefix)


def _seed(folder: Path, workload: Workload) -> Path:
    model = workload.model
    weights = workloads.checkpoint(model) if model else workloads.synthetic(workload.size, workload.tensors)
    save_file(weights, folder / "model.safetensors")
    return folder


def headline(bench: Bench):
    """About 1% changed, through S3, beside ModelExpress."""
    return bench.run("1%", bench.workload, ["sparse_delta", "xor_delta", "ModelExpress"], 15, bench.s3)


def folder(bench: Bench):
    """The same steps through a folder, beside plain torch and verl."""
    names = ["sparse_delta", "one thread", PlainTorch.name, VerlSparse.name]
    return bench.run("1%", bench.workload, names, 15, None)


def checkpoints(bench: Bench):
    """The same steps through S3, beside whole checkpoints."""
    names = ["sparse_delta", "full", Safetensors.name, DistributedCheckpoint.name]
    return bench.run("1%", bench.workload, names, 5, bench.s3)


def link(bench: Bench):
    """encode=compact, with both sides behind a link of 100 Mbit/s."""
    with throttled(bench.s3, LINK_BITS_PER_SECOND) as slow:
        return bench.run("100 Mbit/s", bench.workload, ["sparse_delta", "compact", "ModelExpress"], 7, slow)


def dense(bench: Bench):
    """25% and 100% changed, against graph=full."""
    cases = {f"{share:.0%}": replace(bench.workload, sigma=None, density=share) for share in (0.25, 1)}
    return _cases(bench, cases, ["sparse_delta", "full"], 5)


def large(bench: Bench):
    """A synthetic model, and one ten times its size. Measuring the larger needs about 14 GB of memory."""
    bench.run("to load the kernels", Workload(size=8e6, tensors=4), ["sparse_delta"], 1, bench.s3)
    cases = {f"{times}x": Workload(size=times * (bench.size or 269e6), tensors=272) for times in (1, 10)}
    return _cases(bench, cases, ["sparse_delta"], 5)


def small(bench: Bench):
    """The same bytes in 64 tensors and in 20,000."""
    cases = {f"{count} tensors": Workload(size=bench.size or 269e6, tensors=count) for count in (64, 20_000)}
    return _cases(bench, cases, ["sparse_delta"], 9)


def vllm(bench: Bench):
    """Into real vLLM servers, beside vLLM's own sparse_disk and checkpoint_weight_patch."""
    with tempfile.NamedTemporaryFile() as out:
        _beside_vllm(
            "vllm_sparse_disk", locate(bench.workload.model), str(bench.steps or 9), out.name, *bench.overrides
        )
        rows = json.load(out)
    print(results.table_of_rows(list(results.medians(rows).values())), flush=True)
    return rows


def reload(bench: Bench):
    """A hybrid MoE in real vLLM and SGLang servers, beside their own reloads."""
    from tests.tools import engine_pause  # it needs transformers, and the part gpu must run without that

    rows = engine_pause.measure(["vllm", "sglang"], "qwen3_next", bench.steps or 5)
    print(results.table_of_rows(rows), flush=True)
    return rows


def layouts(bench: Bench):
    """Experts that the engine has rearranged, beside the same experts as they were loaded."""
    rows = rearranging.measure(bench.steps or 7)
    print(results.table_of_rows(rows), flush=True)
    return rows


def replica(bench: Bench):
    """A vLLM that starts from a history of 100 versions in a folder, beside one that starts from a checkpoint."""
    workload = bench.workload
    rows = replicas.measure(locate(workload.model), workload.sigma, 100, bench.steps or 2, bench.overrides)
    print(results.table_of_rows(list(results.medians(rows).values())), flush=True)
    return rows


def models(bench: Bench):
    """A vLLM rank's extra host memory, for each architecture. Nothing is timed."""
    with tempfile.NamedTemporaryFile() as out:
        _beside_vllm("vllm_memory", out.name, VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_CPU_OMP_THREADS_BIND="nobind")
        rows = json.load(out)
    print(results.table_of_rows(rows), flush=True)
    return rows


def _beside_vllm(module: str, *arguments: str | Path, **variables: str) -> None:
    command = [Vllm.python(), "-m", f"tests.tools.bench.{module}", *arguments]
    environment = os.environ | ENVIRONMENT | {"VLLM_TARGET_DEVICE": "cpu"} | variables
    subprocess.run(command, env=environment, check=True, timeout=1800)


def gpu(bench: Bench):
    """16 GB on a GPU, through a folder: a host base and a device base, beside plain torch. Run only when named.

    They run one after another. Each takes four times the model's size on the GPU, so a smaller GPU gets less.
    """
    room = 10e9 if bench.device == "cpu" else torch.cuda.get_device_properties(bench.device).total_memory
    size = bench.size or min(16e9, room / 5)
    names = ["sparse_delta", "device base", PlainTorch.name]
    return [row for name in names for row in bench.run("1%", Workload(size=size), [name], 5, None)]


def host(bench: Bench):
    """The host's CPU time on a simulated GPU, beside release 0.1's."""
    with host_cpu.released() as earlier:
        rows = host_cpu.measure({host_cpu.NOW: host_cpu.ROOT, host_cpu.EARLIER: earlier}, steps=bench.steps or 15)
    print(results.table_of_rows(rows), flush=True)
    return rows


def _cases(bench: Bench, cases: dict[str, Workload], names: list[str], steps: int):
    return [row for case, workload in cases.items() for row in bench.run(case, workload, names, steps, bench.s3)]


def _suite(name: str, arguments: Sequence[str], bench: Bench):
    with tempfile.TemporaryDirectory() as out:
        if status := refit(["bench", f"suite={name}", f"out={out}", *arguments, *bench.overrides]):
            raise SystemExit(status)
        return read(Path(out, name))


def audit(bench: Bench):
    return auditing.costs(workloads.checkpoint(bench.workload.model), bench.workload.sigma, bench.steps or 15)


def features(bench: Bench):
    """fp32 masters, FP8, merged LoRA, catching up, waking and `refit inspect`, on SmolLM2-135M through a folder."""
    return featuring.measure(featuring.WITH_TARGETS, bench.steps or 21, bench.overrides)


def matrix(bench: Bench):
    """Each feature through each interface, on three models and at three densities. Run only when named."""
    return featuring.measure(featuring.cases(), bench.steps or 3, bench.overrides)


def history(bench: Bench):
    """500 versions at 0.1% and at 1% changed, and bisections of the first 256."""
    weights = workloads.synthetic(bench.size or 32e6, 32)
    rows = [long_history.costs(weights, density) for density in (0.001, 0.01)]
    print(results.table_of_rows(rows), flush=True)
    return rows


def quantised(bench: Bench):
    """Real optimizer steps in each quantised format, through a folder."""
    return quantising.costs(bench.workload.model, bench.steps or 3)


def fanout(bench: Bench):
    return fanning_out.counts(workloads.checkpoint(bench.workload.model), bench.workload.sigma)


def region(bench: Bench):
    return fanning_out.region()


def read(results: Path) -> list[dict]:
    return pq.read_table(results).to_pylist(maps_as_pydicts="strict")


ONLY_WHEN_NAMED = ("gpu", "matrix")
_SUITES = {"ranks": ["size=1e9", "steps=5"], "planning": [], "watchers": [], "nixl": []}  # of `refit bench`
PARTS: dict[str, Callable[[Bench], list[dict]]] = {
    **{part.__name__: part for part in (headline, folder, vllm, checkpoints, link, dense, large, small, gpu, host)},
    **{
        part.__name__: part
        for part in (features, matrix, quantised, reload, layouts, replica, models, audit, history, fanout, region)
    },
    **{name: partial(_suite, name, arguments) for name, arguments in _SUITES.items()},
}
