"""Requests to one S3 bucket: the boto3 client, its retries, and the cause of a failure in words."""

import math
import random
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from refit.pipeline.errors import ConfigError, MissingError, StoreError
from refit.pipeline.runtime.checks import one_of
from refit.stages.stores.buckets import ATTEMPTS, check_endpoint

T = TypeVar("T")

_THROTTLED = {"SlowDown", "Throttling", "ThrottlingException", "RequestLimitExceeded", "TooManyRequests", "429"}
_TRANSIENT = {"RequestTimeout", "InternalError", "ConditionalRequestConflict", "OperationAborted", "IncompleteBody"}
_FULL = {"QuotaExceeded", "XMinioStorageFull", "InsufficientStorage", "507"}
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


class Refused(StoreError):
    """The server answered with an error."""

    def __init__(self, message: str, status: int = 0, code: str = "") -> None:
        super().__init__(message)
        self.status, self.code = status, code


class S3Client:
    """Retries are ours, not botocore's, so that they cover the reading of a body and stop at a deadline."""

    def __init__(
        self,
        endpoint_url: str | None,
        region: str | None,
        profile: str | None,
        addressing_style: str,
        connections: int,
        attempts: int | None,
        timeout_s: float,
    ) -> None:
        check_endpoint(endpoint_url, CHECK_KEYS)
        one_of("store.addressing_style", addressing_style, ("auto", "path", "virtual"))
        self._endpoint_url, self._region, self._profile = endpoint_url, region, profile
        self._addressing_style, self._connections = addressing_style, connections
        self.attempts, self.timeout_s = attempts, timeout_s
        self._client: Any = None
        self._lock = threading.Lock()

    def call(self, verb: str, where: str, request: Callable[[Any], T]) -> T:
        """Run `request` on the boto3 client, again after each failure that may pass."""
        from botocore.exceptions import BotoCoreError, ClientError
        from urllib3.exceptions import HTTPError

        deadline, attempt = time.monotonic() + self.timeout_s, 0
        while True:
            attempt += 1
            try:
                return request(self._connect())
            except (BotoCoreError, ClientError, HTTPError, OSError) as error:
                pause_s = min(0.05 * 2 ** min(attempt - 1, 7), 5) * random.uniform(0.5, 1)
                most = self.attempts or (math.inf if _is_throttled(error) else ATTEMPTS)
                if attempt >= most or time.monotonic() + pause_s >= deadline or not _may_pass(error):
                    raise self._explain(error, verb, where, attempt) from error
            time.sleep(pause_s)

    def close(self) -> None:
        with self._lock:
            client, self._client = self._client, None
        if client is not None:
            client.close()

    def _connect(self) -> Any:
        with self._lock:
            if self._client is None:
                self._client = self._build()
            return self._client

    def _build(self) -> Any:
        import boto3
        import botocore.session
        from botocore.config import Config

        core = botocore.session.get_session()
        # botocore's date parser costs more than the rest of a listing, and we read few dates.
        core.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=str)
        config = Config(
            connect_timeout=min(self.timeout_s, 10),
            read_timeout=min(self.timeout_s, 60),
            retries={"total_max_attempts": 1, "mode": "standard"},
            max_pool_connections=self._connections,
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

    def _explain(self, error: Exception, verb: str, where: str, attempts: int) -> StoreError:
        from botocore import exceptions

        server = f" at {self._client.meta.endpoint_url}" if self._client else ""
        opening = f"Cannot {verb} {where}{server}" + (f" after {attempts} attempts" if attempts > 1 else "")
        if isinstance(error, exceptions.ClientError):
            status, code = _answer(error)
            if code == "NoSuchKey":
                return MissingError(f"{where} does not exist.")
            cause = _CAUSES.get(code) or f"the server said {error.response['Error'].get('Message', '')[:200]!r}"
            return Refused(f"{opening} (HTTP {status}, {code[:60]!r}): {cause}.", status, code)
        if isinstance(error, exceptions.NoCredentialsError | exceptions.PartialCredentialsError):
            self.close()  # a client looks for credentials only once
            return StoreError(f"{opening}: no credentials were found. {CHECK_KEYS}.")
        if isinstance(error, exceptions.EndpointConnectionError | exceptions.ConnectTimeoutError):
            return StoreError(f"{opening}: could not connect. Check that the store is up, and store.endpoint_url.")
        if isinstance(error, exceptions.ReadTimeoutError | TimeoutError):
            return StoreError(f"{opening}: the request timed out (timeout_s={self.timeout_s:g}).")
        return StoreError(f"{opening}: {error}")


def _drop_expect(params: dict[str, Any], **_: object) -> None:
    params["headers"].pop("Expect", None)


def _answer(error: Any) -> tuple[int, str]:
    status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    return status, error.response.get("Error", {}).get("Code") or str(status)


def _is_throttled(error: Exception) -> bool:
    """S3 takes minutes to scale a new prefix up, and answers so meanwhile."""
    from botocore.exceptions import ClientError

    status, code = _answer(error) if isinstance(error, ClientError) else (0, "")
    return code in _THROTTLED or status == 429


def _may_pass(error: Exception) -> bool:
    from botocore import exceptions

    if isinstance(error, exceptions.ClientError):
        status, code = _answer(error)
        return code in _THROTTLED | _TRANSIENT or (status in (408, 429, 500, 502, 503, 504) and code not in _FULL)
    if isinstance(error, exceptions.BotoCoreError):
        return isinstance(
            error, exceptions.ConnectionError | exceptions.HTTPClientError | exceptions.IncompleteReadError
        )
    return True
