"""Other ways to move weights through S3, as contenders. Each gets as many threads as ours."""

import os
import tempfile
import time
import warnings
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.torch import save_file

from refit.pipeline.cli.bench.sides import with_snapshots
from refit.pipeline.memory.bits import integers
from refit.pipeline.publishing.chain import Snapshots
from refit.pipeline.runtime.threads import ThreadPools, default_count
from tests.servers import BUCKET, s3_client


@dataclass(frozen=True)
class ModelExpress:
    """Its real S3 clients, from a seed that both sides have. Its calls to the control plane's records are not timed."""

    endpoint: str
    prefix: str
    address: str
    seed: Path
    name: str = "ModelExpress"

    def _driver(self):
        os.environ["AWS_ENDPOINT_URL"] = self.endpoint
        os.environ["MX_REFIT_DELTA_BUCKET_BYTES"] = str(32 << 20)  # else a small model is encoded on one thread
        from tests.peers.modelexpress import driver

        return driver, driver.Setup(self.address, f"s3://{BUCKET}/{self.prefix}", self.seed, self.prefix, self._id(0))

    def _id(self, number: int) -> str:
        return f"{self.prefix}-v{number}"

    @contextmanager
    def sending(self, held, group):
        driver, setup = self._driver()

        def send(number):
            start, blocked = time.perf_counter(), 0.0
            if number:
                staged = trainer.stage(self._id(number), held.tensors)
                blocked = time.perf_counter() - start
                staged.publish()
            return lambda: {"stage_seconds": blocked} | finish(number)

        def finish(number):
            if number:
                records.ready(self._id(number))
            records.create(self._id(number + 1), self._id(number))
            sent = sum(_sizes(client, f"{self.prefix}/{self._id(number)}/").values())
            # It replays at most 64 versions, so its orchestrator must ask for a full one that often.
            return {"wire_bytes": sent, "written_bytes": with_snapshots(Snapshots("inline"), sent, held.nbytes)}

        with (
            closing(s3_client(self.endpoint)) as client,
            driver.Orchestrator(setup) as records,
            driver.Trainer(setup, held.tensors) as trainer,
        ):
            yield send

    @contextmanager
    def receiving(self, held, group):
        driver, setup = self._driver()

        def receive(number):
            staged = generator.stage(self._id(number)) if number else None
            start = time.perf_counter()
            generator.install(staged) if number else _reload(self.seed, held, workers)
            pause = time.perf_counter() - start
            return lambda: {"pause_seconds": pause}

        with ExitStack() as stack:
            workers = stack.enter_context(closing(ThreadPools(default_count(), 600)))
            cache = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="modelexpress-")))
            generator = stack.enter_context(driver.Generator(setup, cache, lambda path: _reload(path, held, workers)))
            yield receive


@dataclass(frozen=True)
class _Checkpoints:
    """Save to a local folder and upload it; download it and load. Only the save blocks, and only the load pauses."""

    endpoint: str
    prefix: str

    @contextmanager
    def sending(self, held, group):
        def send(number):
            start = time.perf_counter()
            self.save(held, Path(folder))
            blocked = time.perf_counter() - start
            for path in Path(folder).iterdir():
                client.upload_file(str(path), BUCKET, f"{self.prefix}/{number}/{path.name}")
            return lambda: {"stage_seconds": blocked, "wire_bytes": _empty(Path(folder))}

        with closing(s3_client(self.endpoint)) as client, tempfile.TemporaryDirectory() as folder:
            yield send

    @contextmanager
    def receiving(self, held, group):
        def receive(number):
            keys = _sizes(client, f"{self.prefix}/{number}/")
            for key in keys:
                client.download_file(BUCKET, key, str(Path(folder, key.rpartition("/")[2])))
            start = time.perf_counter()
            self.load(held, Path(folder))
            pause = time.perf_counter() - start
            return lambda: {"pause_seconds": pause, "read_bytes": _empty(Path(folder))}

        with closing(s3_client(self.endpoint)) as client, tempfile.TemporaryDirectory() as folder:
            yield receive


class Safetensors(_Checkpoints):
    name = "safetensors"

    def save(self, held, folder):
        save_file(held.tensors, folder / "model.safetensors")

    def load(self, held, folder):
        with closing(ThreadPools(default_count(), 600)) as workers:
            _reload(folder, held, workers)


class DistributedCheckpoint(_Checkpoints):
    name = "torch.distributed.checkpoint"

    def save(self, held, folder):
        import torch.distributed.checkpoint as dcp

        writer = dcp.FileSystemWriter(folder, thread_count=default_count(), sync_files=False)
        with warnings.catch_warnings(action="ignore"):  # that there is no process group
            dcp.save(held.tensors, storage_writer=writer, no_dist=True)

    def load(self, held, folder):
        import torch.distributed.checkpoint as dcp

        with warnings.catch_warnings(action="ignore"):
            dcp.load(held.tensors, checkpoint_id=folder, no_dist=True)


def _reload(folder: Path, held, workers: ThreadPools) -> None:
    """The least that an engine's reload can be: a copy from mapped files into the live weights."""
    pairs = []
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            pairs += [(held.tensors[name], file.get_tensor(name)) for name in file.offset_keys()]
    workers.map(lambda pair: np.copyto(*(integers(tensor).numpy() for tensor in pair)), pairs)


def _sizes(client, prefix: str) -> dict[str, int]:
    return {own["Key"]: own["Size"] for own in client.list_objects_v2(Bucket=BUCKET, Prefix=prefix).get("Contents", [])}


def _empty(folder: Path) -> int:
    """Remove the files, and give their size."""
    sizes = {path: path.stat().st_size for path in folder.iterdir()}
    for path in sizes:
        path.unlink()
    return sum(sizes.values())
