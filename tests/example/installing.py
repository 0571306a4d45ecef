"""Installing the example package as a user would, and running its server."""

import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

from tests.example.refit_example.server import Server


def install(folder):
    """Build and install it into a folder of its own, which is returned for PYTHONPATH."""
    source = shutil.copytree(Path(__file__).parent, folder / "source", ignore=shutil.ignore_patterns("__pycache__"))
    options = ["--quiet", "--offline", "--no-cache", "--no-deps", "--no-build-isolation", "--python", sys.executable]
    uv = Path(sys.executable).with_name("uv")
    subprocess.run([uv, "pip", "install", *options, "--target", folder / "site", source], check=True, timeout=120)
    return folder / "site"


@contextmanager
def serving():
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
