"""Azure Blob Storage and Google Cloud Storage on loopback. Each gives an endpoint that has the bucket `BUCKET`."""

import base64
import hmac
import json
import os
import subprocess
import tempfile
import time
from contextlib import closing, contextmanager
from email.utils import formatdate
from http.client import HTTPConnection
from pathlib import Path

from tests.servers import BUCKET, free_ports
from tests.stages.stores.proxy import Proxy

ACCOUNT, KEY = "testing", base64.b64encode(b"testing-secret").decode()
# With these, neither client asks a metadata service for credentials.
CREDENTIALS = {
    "AZURE_STORAGE_ACCOUNT_NAME": ACCOUNT,
    "AZURE_STORAGE_ACCOUNT_KEY": KEY,
    "GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(
        {"disable_oauth": True, "client_email": "", "private_key": "", "private_key_id": ""}
    ),
}


@contextmanager
def azurite():
    program = Path(__file__).parents[3] / ".venv-azurite/node_modules/.bin/azurite-blob"
    if not program.exists():
        raise RuntimeError("Azurite is not installed. Run `make peers`.")
    (port,) = free_ports(1)
    flags = ["--blobHost=127.0.0.1", f"--blobPort={port}", "--disableTelemetry", "--skipApiVersionCheck", "--silent"]
    with tempfile.TemporaryDirectory(prefix="azurite-") as folder:
        environment = os.environ | {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}"}
        server = subprocess.Popen([program, *flags], cwd=folder, env=environment, stdin=subprocess.DEVNULL)
        try:
            deadline = time.monotonic() + 120
            while True:
                try:
                    _create_container(port)
                    break
                except ConnectionError:
                    if server.poll() is not None or time.monotonic() > deadline:
                        raise
                    time.sleep(0.1)
            yield f"http://127.0.0.1:{port}/{ACCOUNT}"
        finally:
            server.kill()
            server.wait()


def _create_container(port):
    """obstore cannot, so this signs the one request by Azure's Shared Key scheme."""
    headers = {"x-ms-date": formatdate(usegmt=True), "x-ms-version": "2023-11-03"}
    signed = "".join(f"{name}:{value}\n" for name, value in headers.items())
    text = "PUT" + "\n" * 12 + f"{signed}/{ACCOUNT}/{ACCOUNT}/{BUCKET}\nrestype:container"
    signature = base64.b64encode(hmac.digest(base64.b64decode(KEY), text.encode(), "sha256")).decode()
    with closing(HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        headers["Authorization"] = f"SharedKey {ACCOUNT}:{signature}"
        connection.request("PUT", f"/{ACCOUNT}/{BUCKET}?restype=container", headers=headers)
        assert (answer := connection.getresponse()).status == 201, answer.read()


def google_front(moto_endpoint):
    """A stand-in for Google's XML API, which obstore uses and the packaged emulators do not offer.

    That API is S3's but for its precondition, so this translates the one header and leaves the rest to moto.
    """

    def rewrite(headers):
        headers["authorization"] = "AWS4-HMAC-SHA256 Credential=testing/20200101/us-east-1/s3/aws4_request"
        headers.pop("if-none-match", None)  # Google does not apply it to writes
        if headers.pop("x-goog-if-generation-match", None) == "0":
            headers["if-none-match"] = "*"

    return closing(Proxy(moto_endpoint, rewrite))
