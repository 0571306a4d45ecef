"""A store in an S3 bucket, on AWS or on any server that honours conditional writes."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from datetime import datetime
from functools import partial
from typing import Any, TypeVar

import boto3
import botocore.session
import numpy as np
from botocore import exceptions
from botocore.config import Config
from urllib3.exceptions import HTTPError

from refit.pipeline.errors import ConfigError, IntegrityError, MissingError, StoreError, log, one_of, whole_number
from refit.pipeline.runtime.threads import IO_THREADS, ThreadPools
from refit.pipeline.store import Joined, Listed, check_key
from refit.stages.backends.stores.buckets import ATTEMPTS, BucketStore, KeyTaken

T = TypeVar("T")

_THROTTLED = {"SlowDown", "Throttling", "ThrottlingException", "RequestLimitExceeded", "TooManyRequests", "429"}
_TRANSIENT = {"RequestTimeout", "InternalError", "ConditionalRequestConflict", "OperationAborted", "IncompleteBody"}
_BROKEN_OFF = exceptions.ConnectionError | exceptions.HTTPClientError | exceptions.IncompleteReadError
_FULL = {"QuotaExceeded", "XMinioStorageFull", "InsufficientStorage", "507"}
_STALE_CREDENTIALS = {"ExpiredToken", "InvalidToken", "InvalidAccessKeyId", "400"}  # HEAD's answers have no code
CHECK_KEYS = "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or store.profile"
_CAUSES = {
    "NoSuchBucket": "the bucket does not exist. Create it, or check uri and store.endpoint_url",
    "InvalidAccessKeyId": f"the server does not know these credentials. {CHECK_KEYS}",
    "SignatureDoesNotMatch": f"the credentials are wrong. {CHECK_KEYS}",
    "ExpiredToken": "the credentials have expired. Renew them",
    "AccessDenied": "access is denied to these credentials. A reader needs s3:GetObject and s3:ListBucket",
    "RequestTimeTooSkewed": "this machine's clock is too far from the server's",
    "AuthorizationHeaderMalformed": "the region is probably wrong. Set store.region",
    "PermanentRedirect": "the bucket is in another region. Set store.region",
    "NotImplemented": "the server lacks a feature. Writing needs conditional writes (If-None-Match)",
    **dict.fromkeys(_THROTTLED, "the server is throttling requests"),
    **dict.fromkeys(_FULL, "the store is full. Free some space, or set retention.keep"),
}

_SMALLEST_PART = 5 << 20  # S3's own limits
_MOST_PARTS = 10_000
_PIECE_BYTES = 1 << 20


class S3Store(BucketStore):
    """Credentials come from the usual AWS variables, profiles and roles.

    An object of more than `part_bytes` is written and read in parts, `connections` at a time. Retries are ours, not
    botocore's, so that they cover the reading of a body and stop at a deadline.
    """

    _failures = (exceptions.BotoCoreError, exceptions.ClientError, HTTPError, OSError)
    _overwrite_advice = " It must honour If-None-Match. For Google Cloud Storage, use gs://."
    _part_bytes: int

    def __init__(
        self,
        uri: str,
        endpoint_url: str | None = None,
        region: str | None = None,
        profile: str | None = None,
        addressing_style: str = "auto",
        part_bytes: int = 16 << 20,
        connections: int = 16,
        attempts: int | None = None,
        timeout_s: float = 300.0,
    ) -> None:
        super().__init__(uri, "s3", CHECK_KEYS, endpoint_url, attempts, timeout_s)
        self._region, self._profile = region, profile
        self._addressing_style = one_of("store.addressing_style", addressing_style, ("auto", "path", "virtual"))
        self._part_bytes = whole_number("store.part_bytes", part_bytes, _SMALLEST_PART)
        self._threads = ThreadPools(whole_number("store.connections", connections), math.inf)
        self._client: Any = None
        self._lock = threading.Lock()

    def get(self, key: str, limit: int) -> bytes:
        def request(client: Any) -> bytes | int:
            answer = client.get_object(**self._address(key))
            with closing(answer["Body"]) as body:
                size = answer.get("ContentLength")
                if size is None or size > min(limit, self._part_bytes):
                    return self.size(key) if size is None else size
                return b"".join(self._pieces(body))

        small_or_size = self._call("read", key, request)
        if isinstance(small_or_size, bytes):
            return small_or_size
        if small_or_size > limit:
            raise IntegrityError(f"{self.uri}/{key} has {small_or_size} bytes; at most {limit} were expected.")
        out = np.empty(small_or_size, np.uint8)
        self.read_into(key, 0, out)
        return out.tobytes()

    def size(self, key: str) -> int:
        with suppress(MissingError):
            return self._request("read", key, "head_object")["ContentLength"]
        # An answer to HEAD has no body, so it cannot tell a missing key from a missing bucket. One to GET can.
        answer = self._request("read", key, "get_object")
        answer["Body"].close()
        return answer["ContentLength"]

    def list(self, prefix: str) -> Iterator[Listed]:
        folder = check_key(prefix.removesuffix("/")) + "/" if prefix else ""
        for page in self._pages("list_objects_v2", folder, {"ContinuationToken": "NextContinuationToken"}):
            for item in page.get("Contents", ()):
                if not item["Key"].endswith("/"):  # consoles make such markers for folders
                    yield Listed(item["Key"].removeprefix(self._prefix), item["Size"], _seconds(item["LastModified"]))

    def sweep(self, older_than_s: float, dry_run: bool = False) -> int:
        markers = {"KeyMarker": "NextKeyMarker", "UploadIdMarker": "NextUploadIdMarker"}
        uploads = [
            item for page in self._pages("list_multipart_uploads", "", markers) for item in page.get("Uploads", ())
        ]
        cutoff, count = time.time() - older_than_s, 0
        for upload in uploads:
            if not upload["Key"].startswith(self._prefix):
                continue
            key = upload["Key"].removeprefix(self._prefix)
            with suppress(MissingError):  # it ended meanwhile
                parts = self._request("list", key, "list_parts", UploadId=upload["UploadId"]).get("Parts", ())
                times = [_seconds(at) for at in (upload.get("Initiated"), *(p["LastModified"] for p in parts)) if at]
                # With no time at all, the upload holds no bytes and may have just begun.
                if max(times, default=cutoff + older_than_s) <= cutoff:
                    if not dry_run:
                        self._request("abort the upload of", key, "abort_multipart_upload", UploadId=upload["UploadId"])
                    count += 1
        return count

    def close(self) -> None:
        self._threads.close()
        self._disconnect()

    def _delete(self, key: str) -> None:
        self._request("delete", key, "delete_object")

    def _write(self, key: str, data: Joined) -> None:
        if data.size <= self._part_bytes:
            self._request("write", key, "put_object", Body=b"".join(data.views), IfNoneMatch="*")
            return
        step = max(self._part_bytes, -(-data.size // _MOST_PARTS))
        upload = self._request("write", key, "create_multipart_upload")["UploadId"]

        def send(start: int) -> dict[str, Any]:
            number, stop = start // step + 1, min(start + step, data.size)
            part = {**self._address(key), "UploadId": upload, "PartNumber": number}
            answer = self._call("write", key, lambda client: client.upload_part(Body=_Body(data, start, stop), **part))
            return {"PartNumber": number, "ETag": answer["ETag"]}

        try:
            sent = {"Parts": self._threads.map(send, range(0, data.size, step))}
            self._request(
                "write", key, "complete_multipart_upload", UploadId=upload, MultipartUpload=sent, IfNoneMatch="*"
            )
        except BaseException:
            try:
                self._request("abort the upload of", key, "abort_multipart_upload", UploadId=upload)
            except StoreError as error:
                if not isinstance(error, MissingError):
                    log.warning("%s Its parts stay until `refit gc` clears them.", error)
            raise

    def _read(self, key: str, offset: int, out: np.ndarray) -> None:
        def request(client: Any, at: int) -> None:
            start, rest = offset + at, out[at : at + self._part_bytes].data
            answer = client.get_object(**self._address(key), Range=f"bytes={start}-{start + len(rest) - 1}")
            with closing(answer["Body"]) as body:
                if start and not answer.get("ContentRange", "").startswith(f"bytes {start}-"):
                    raise StoreError(f"Cannot read {self.uri}/{key}: the server ignores the Range header.")
                if answer.get("ContentLength") != len(rest):
                    raise IntegrityError
                for piece in self._pieces(body):
                    rest[: len(piece)] = piece
                    rest = rest[len(piece) :]

        parts = range(0, out.size, self._part_bytes)
        self._threads.map(lambda at: self._call("read", key, partial(request, at=at)), parts)

    def _pieces(self, body: Any) -> Iterator[bytes]:
        """botocore raises if the body is shorter than its header said."""
        deadline = time.monotonic() + self._timeout_s
        while piece := body.read(_PIECE_BYTES):
            yield piece
            if time.monotonic() > deadline:
                raise TimeoutError

    def _pages(self, operation: str, folder: str, markers: dict[str, str]) -> Iterator[dict[str, Any]]:
        arguments = {"Bucket": self._bucket, "Prefix": self._prefix + folder}
        while True:
            page = self._call("list", folder, lambda client: getattr(client, operation)(**arguments))
            yield page
            if not page.get("IsTruncated"):
                return
            following = {name: page[field] for name, field in markers.items() if page.get(field)}
            if following.items() <= arguments.items():
                raise StoreError(f"Cannot list {self.uri}/{folder}: the server gives the same page again and again.")
            arguments.update(following)

    def _request(self, verb: str, key: str, operation: str, **arguments: Any) -> Any:
        arguments |= self._address(key)
        return self._call(verb, key, lambda client: getattr(client, operation)(**arguments))

    def _address(self, key: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._prefix + check_key(key)}

    def _call(self, verb: str, key: str, request: Callable[[Any], T]) -> T:
        """Run `request` on the boto3 client."""

        def attempt() -> T:
            try:
                return request(self._connect())
            except exceptions.ClientError as error:
                if _answer(error)[1] not in _STALE_CREDENTIALS:
                    raise
            self._disconnect()  # a client reads its credentials only once, and they may have been renewed since
            return request(self._connect())

        return self._retrying(verb, key, attempt)

    def _attempts_for(self, error: Exception, verb: str) -> float:
        if isinstance(error, exceptions.ClientError):
            status, code = _answer(error)
            if code in _THROTTLED or status == 429:  # S3 takes minutes to scale a new prefix up
                return self._attempts or math.inf
            may_pass = code in _TRANSIENT or (status in (408, 500, 502, 503, 504) and code not in _FULL)
        else:
            may_pass = isinstance(error, _BROKEN_OFF | HTTPError | OSError)
        return (self._attempts or ATTEMPTS) if may_pass else 1

    def _explain(self, error: Exception, verb: str, where: str, attempts: int) -> Exception:
        server = f" at {self._client.meta.endpoint_url}" if self._client else ""
        opening = f"Cannot {verb} {where}{server}" + (f" after {attempts} attempts" if attempts > 1 else "")
        if isinstance(error, exceptions.ClientError):
            status, code = _answer(error)
            if verb == "write" and (status == 412 or code in ("NoSuchUpload", "ConditionalRequestConflict")):
                return KeyTaken()
            if code in ("NoSuchKey", "NoSuchUpload") or (error.operation_name == "HeadObject" and status < 500):
                return MissingError(f"{where} does not exist.")
            cause = _CAUSES.get(code) or f"the server said {error.response['Error'].get('Message', '')[:200]!r}"
            kind = IntegrityError if status == 416 else StoreError
            return kind(f"{opening} (HTTP {status}, {code[:60]!r}): {cause}.")
        if isinstance(error, exceptions.NoCredentialsError | exceptions.PartialCredentialsError):
            self._disconnect()  # a client looks for credentials only once
            return StoreError(f"{opening}: no credentials were found. {CHECK_KEYS}.")
        if isinstance(error, exceptions.EndpointConnectionError | exceptions.ConnectTimeoutError):
            return StoreError(f"{opening}: could not connect. Check that the store is up, and store.endpoint_url.")
        if isinstance(error, exceptions.ReadTimeoutError | TimeoutError):
            return StoreError(f"{opening}: the request timed out (timeout_s={self._timeout_s:g}).")
        return StoreError(f"{opening}: {error}")

    def _connect(self) -> Any:
        with self._lock:
            if self._client is None:
                self._client = self._build()
            return self._client

    def _disconnect(self) -> None:
        with self._lock:
            client, self._client = self._client, None
        if client is not None:
            client.close()

    def _build(self) -> Any:
        core = botocore.session.get_session()
        # botocore's date parser costs more than the rest of a listing, and we read few dates.
        core.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=str)
        config = Config(
            connect_timeout=min(self._timeout_s, 10),
            read_timeout=min(self._timeout_s, 60),
            retries={"total_max_attempts": 1, "mode": "standard"},
            max_pool_connections=self._threads.count + IO_THREADS,  # callers' own threads make requests too
            tcp_keepalive=True,
            parameter_validation=False,
            # Readers check our own hashes. Servers' checksums cost a pass over the bytes, and some go unchecked.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
            s3={"addressing_style": self._addressing_style, "payload_signing_enabled": False},
        )
        try:
            session = boto3.Session(botocore_session=core, profile_name=self._profile, region_name=self._region)
            client = session.client("s3", endpoint_url=self._endpoint_url, config=config)
        except ValueError as error:
            raise ConfigError(f"The S3 settings cannot be used: {error}") from error
        # Waiting for "100 Continue" adds a round trip to every write.
        client.meta.events.register_last("before-call.s3", _drop_expect)
        return client


class _Body:
    """One part of an upload, as the file that botocore sends: straight from the caller's memory."""

    def __init__(self, data: Joined, start: int, stop: int) -> None:
        self._data, self._start, self._size, self._at = data, start, stop - start, 0

    def read(self, size: int = -1) -> bytes | memoryview:
        stop = self._size if size < 0 else min(self._at + size, self._size)
        pieces = self._data.between(self._start + self._at, self._start + stop)
        self._at = stop
        return pieces[0] if len(pieces) == 1 else b"".join(pieces)

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def tell(self) -> int:
        return self._at


def _drop_expect(params: dict[str, Any], **_: object) -> None:
    params["headers"].pop("Expect", None)


def _answer(error: Any) -> tuple[int, str]:
    status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    return status, error.response.get("Error", {}).get("Code") or str(status)


def _seconds(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp).timestamp()
