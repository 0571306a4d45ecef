"""S3 servers on loopback, for tests and benchmarks."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

BUCKET = "refit"
ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing-secret",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for each in sockets:
            each.bind(("127.0.0.1", 0))
        return [each.getsockname()[1] for each in sockets]


def s3_client(endpoint: str):
    """A plain boto3 client, to look at a bucket from outside or to damage it."""
    import boto3
    from botocore.config import Config

    return boto3.Session().client(
        "s3",
        endpoint_url=endpoint,
        region_name="us-east-1",
        aws_access_key_id=ENVIRONMENT["AWS_ACCESS_KEY_ID"],
        aws_secret_access_key=ENVIRONMENT["AWS_SECRET_ACCESS_KEY"],
        config=Config(retries={"total_max_attempts": 1}, request_checksum_calculation="when_required"),
    )


@contextmanager
def moto() -> Iterator[str]:
    """The endpoint of a moto server that has the bucket `BUCKET`."""
    (port,) = free_ports(1)
    with (
        tempfile.TemporaryDirectory(prefix="moto-") as folder,
        _serve([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)], port, folder) as endpoint,
    ):
        yield endpoint


@contextmanager
def seaweedfs() -> Iterator[str]:
    """The endpoint of a SeaweedFS server that has the bucket `BUCKET`, and accepts only `ENVIRONMENT`'s keys."""
    installed = Path(__file__).resolve().parents[1] / ".venv-seaweedfs" / "bin"
    weed = shutil.which("weed") or shutil.which("weed", path=installed)
    if weed is None:
        raise RuntimeError("SeaweedFS is not installed. Run `bash tests/peers/setup/seaweedfs.sh`.")
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    keys = {"accessKey": ENVIRONMENT["AWS_ACCESS_KEY_ID"], "secretKey": ENVIRONMENT["AWS_SECRET_ACCESS_KEY"]}
    user = {"name": "tests", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
    with tempfile.TemporaryDirectory(prefix="seaweedfs-") as folder:
        Path(folder, "s3.json").write_text(json.dumps({"identities": [user]}))
        command = [
            *(weed, "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
            *("-master.telemetry=false", "-master.peers=none", "-master.volumeSizeLimitMB=1024"),
            *("-volume.max=64", "-volume.preStopSeconds=0", "-volume.minFreeSpace=100MiB"),
            *("-s3", f"-s3.config={folder}/s3.json", "-s3.port.iceberg=0"),
            *(f"-{name}={port}" for name, port in ports.items()),
        ]
        try:
            with _serve(command, ports["s3.port"], folder) as endpoint:
                yield endpoint
        finally:
            for port in ports.values():
                for leftover in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                    leftover.unlink()


@contextmanager
def _serve(command: list[str], port: int, folder: str) -> Iterator[str]:
    from botocore.exceptions import BotoCoreError, ClientError

    endpoint, log = f"http://127.0.0.1:{port}", Path(folder, "server.log")
    with log.open("wb") as output:
        server = subprocess.Popen(command, cwd=folder, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    try:
        client, deadline = s3_client(endpoint), time.monotonic() + 120
        while True:
            try:
                if not client.list_buckets()["Buckets"]:
                    client.create_bucket(Bucket=BUCKET)
                for key in ("ready", "warm"):  # a new SeaweedFS holds its second write back for 13 s
                    client.put_object(Bucket=BUCKET, Key=key, Body=b"x")
                break
            except (BotoCoreError, ClientError) as error:
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{command[:3]} did not start:\n{log.read_text()[-3000:]}") from error
                time.sleep(0.1)
        client.close()
        yield endpoint
    finally:
        server.kill()
        server.wait()
