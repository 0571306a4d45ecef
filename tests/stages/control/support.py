"""Small things that the control plane's tests share."""

import time

import grpc
from google.protobuf.message_factory import GetMessageClass

from refit.pipeline.history.format import Entry, Ref


def entry(number: int, version: str | None = None, time_s: float | None = None) -> Entry:
    version = version or f"v{number}"
    return Entry(
        number=number,
        version=version,
        parent=None,
        counter=number,
        manifest=Ref("manifest", 1, f"hash of {version}"),
        fingerprint="",
        total_bytes=0,
        changed_bytes=0,
        wire_bytes=0,
        time_s=float(number) if time_s is None else time_s,
    )


def eventually(check, timeout_s: float = 60.0):
    """The first true value of `check()`."""
    deadline = time.monotonic() + timeout_s
    while not (value := check()):
        assert time.monotonic() < deadline, "The condition never held."
        time.sleep(0.01)
    return value


class Raw:
    """A bare client of one service: `raw.GetVersion(run="a", number=1)` gives the reply, or the status code."""

    def __init__(self, channel: grpc.Channel, service) -> None:
        self._channel, self._service = channel, service

    def __getattr__(self, name: str):
        method = self._service.descriptor.methods_by_name[name]

        def call(**fields):
            request = GetMessageClass(method.input_type)(**fields).SerializeToString()
            try:
                reply = self._channel.unary_unary(f"/{self._service.name}/{name}")(request, timeout=60)
            except grpc.RpcError as error:
                return error.code()
            return GetMessageClass(method.output_type).FromString(reply)

        return call
