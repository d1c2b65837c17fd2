"""Send signed requests with urllib3, tell passing faults from lasting ones, and retry the former."""

import base64
import hashlib
import http.client
import logging
import os
import ssl
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar
from xml.etree import ElementTree

import tenacity
import urllib3
from botocore import exceptions as boto
from botocore.awsrequest import AWSPreparedRequest
from botocore.httpsession import URLLib3Session

from ckptio.backends.redact import redact
from ckptio.backends.s3_signer import Signer
from ckptio.errors import ConfigError, StorageError

T = TypeVar("T")
log = logging.getLogger(__name__)

FIRST_CONTACT = 3.0
"""Seconds to keep trying an endpoint or credentials that have never worked: they are most likely wrong."""

# Seconds of silence after which a first try, and then a later one, is dropped.
_SILENCE_AT_FIRST_CONTACT = (4.0, 8.0)
_SILENCE = (20.0, 60.0)
_CONNECTIONS = 64
_LARGEST_REPLY = 64 << 20
_BACK_OFF = tenacity.wait_random_exponential(multiplier=0.05, max=10)

_PASSING_STATUSES = {408, 429, 500, 502, 503, 504}
_PASSING_CODES = {
    "BadDigest",
    "ConditionalRequestConflict",
    "IncompleteBody",
    "InternalError",
    "OperationAborted",
    "RequestTimeout",
    "SlowDown",
    "XAmzContentSHA256Mismatch",
}
_EXPIRED_CODES = {"ExpiredToken", "InvalidToken", "InvalidTokenId", "TokenRefreshRequired"}
_NETWORK_ERRORS = (
    OSError,
    http.client.HTTPException,
    urllib3.exceptions.HTTPError,
    boto.ConnectionError,
    boto.HTTPClientError,
)
_CHECK_KEYS = "Check the credentials: the AWS_* variables, the profile, or key and secret in storage_options."
_CHECK_ENDPOINT = "Check the endpoint and the network."
_ADVICE = {
    "AccessDenied": "The credentials need s3:ListBucket, s3:GetObject, s3:PutObject and s3:DeleteObject.",
    "InvalidAccessKeyId": _CHECK_KEYS,
    "NoSuchBucket": "Create the bucket, or correct the URL.",
    "RequestTimeTooSkewed": "Set this machine's clock.",
    "SignatureDoesNotMatch": _CHECK_KEYS,
    **dict.fromkeys(_EXPIRED_CODES, "Renew the credentials."),
}


class Fault(Exception):
    """One try that failed. `passing` says that another may succeed."""

    def __init__(
        self, text: str, *, passing: bool, advice: str = "", status: int = 0, code: str = ""
    ) -> None:
        super().__init__(text)
        self.passing, self.advice, self.status, self.code = passing, advice, status, code

    @property
    def unsupported(self) -> bool:
        return self.status == 501 or self.code == "NotImplemented"


@contextmanager
def network() -> Iterator[None]:
    """Turn the errors of a connection into a `Fault`."""
    try:
        yield
    except _NETWORK_ERRORS as error:
        cause: BaseException = error
        while cause.__context__ and not isinstance(cause, ssl.SSLError | Fault):
            cause = cause.__context__
        if isinstance(cause, ssl.SSLCertVerificationError):
            advice = (
                "For a private CA, set AWS_CA_BUNDLE, or client_kwargs: {verify: FILE} in storage_options."
            )
            raise Fault(str(cause), passing=False, advice=advice) from None
        cause = error if isinstance(cause, Fault) or not isinstance(cause, _NETWORK_ERRORS) else cause
        raise Fault(f"{type(cause).__name__}: {cause}", passing=True, advice=_CHECK_ENDPOINT) from None


def content_md5(pieces: Iterable[bytes | memoryview]) -> str:
    digest = hashlib.md5(usedforsecurity=False)
    for piece in pieces:
        digest.update(piece)
    return base64.b64encode(digest.digest()).decode()


def discard(response: Any) -> None:
    """Give up a response, and its connection with it."""
    response.close()
    response.release_conn()


def _parse(body: bytes) -> ElementTree.Element:
    try:
        root = ElementTree.fromstring(body.lstrip())
    except (ElementTree.ParseError, LookupError, ValueError):
        return ElementTree.Element("")
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
    return root


def _refusal(status: int, reply: ElementTree.Element) -> Fault:
    code = reply.findtext("Code", "")
    passing = status in _PASSING_STATUSES or code in _PASSING_CODES or (status, code) == (409, "")
    text = f"HTTP {status} {code}: {reply.findtext('Message', '')}"[:400].rstrip(": .")
    advice = _ADVICE.get(code, "" if code else _CHECK_ENDPOINT)
    return Fault(text, passing=passing or code in _EXPIRED_CODES, advice=advice, status=status, code=code)


class _Process:
    """What one process holds of a client."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.signer: Signer | None = None
        self.sessions: dict[float, Any] = {}


class Client:
    """Requests to one bucket. `send` and `ask` make one try, and belong inside `retrying`."""

    def __init__(self, options: Mapping[str, Any], bucket: str, timeout: float) -> None:
        self._options, self._bucket, self._timeout = options, bucket, timeout
        self._region: str | None = None
        self._endpoint = "S3"
        self._proven = False  # Whether endpoint and credentials have ever worked.
        self.trust_endpoint = False
        """Set it to wait out an outage even before the endpoint has ever answered."""
        self._tries = threading.local()
        # By process id. A forked child makes its own, and never touches its parent's locks and sockets.
        self._processes: dict[int, _Process] = {}

    @property
    def repeating(self) -> bool:
        """Whether this thread is in a second or later try."""
        return bool(getattr(self._tries, "repeating", False))

    def retrying(self, what: str, once: Callable[[], T]) -> T:
        """Call `once` until it gives no passing fault or time is up. `what` completes "Cannot ..."."""
        self._tries.repeating = False
        try:
            return once()
        except Fault as error:
            fault = error
        # The clock starts here, since a long transfer was making progress until it broke.
        started = time.monotonic()

        def left() -> float:
            doubtful = not self._proven and (
                fault.code in _EXPIRED_CODES or not (fault.status or self.trust_endpoint)
            )
            patience = min(self._timeout, FIRST_CONTACT) if doubtful else self._timeout
            return started + patience - time.monotonic()

        def again() -> T:
            nonlocal fault
            log.info("Trying again to %s: %s", what, redact(str(fault), self._options))
            try:
                return once()
            except Fault as error:
                fault = error
                raise

        if fault.passing:
            self._tries.repeating = True
            try:
                return tenacity.Retrying(
                    retry=tenacity.retry_if_exception(lambda error: error is fault and fault.passing),
                    wait=lambda state: max(0, min(_BACK_OFF(state), left())),
                    stop=lambda _: left() <= 0,
                    reraise=True,
                )(again)
            except Fault:
                pass
        spent = f" Gave up after {time.monotonic() - started:.0f} s of retries." if fault.passing else ""
        reason = redact(f"{self._endpoint} gave {fault}", self._options).rstrip(".")
        raise StorageError(f"Cannot {what}: {reason}.{spent} {fault.advice}".rstrip())

    def signer(self) -> Signer:
        process = self._process()
        with process.lock:
            if process.signer is None:
                with self._signing():
                    process.signer = Signer(self._options, self._bucket, self._region, self._timeout)
                self._endpoint = process.signer.endpoint
            return process.signer

    def send(
        self, operation: str, headers: Mapping[str, str] | None = None, body: Any = None, **params: Any
    ) -> Any:
        """The successful urllib3 response, with its body unread. `body` is bytes or an `Upload`."""
        signer = self.signer()
        with self._signing():
            request, means = signer.build(operation, params)
            request.data = request.data if body is None else body
            extra = dict(headers or {})
            if isinstance(request.data, bytes) and request.data:
                extra["Content-MD5"] = content_md5([request.data])
            if request.method in ("PUT", "POST"):
                extra["Content-Length"] = str(len(request.data or b""))
            for name, value in extra.items():
                del request.headers[name]
                request.headers[name] = value
            signer.sign(operation, request, means)

        signed = dict(request.headers.items())
        content = request.data or None
        if hasattr(content, "read"):
            content = iter(request.data)
            if self.repeating:
                # A server that refuses in mid-upload resets the connection, and its reason is lost.
                signed["Expect"] = b"100-continue"
        prepared = AWSPreparedRequest(request.method, request.url, signed, content, stream_output=True)
        with network():
            response = self._session(signer).send(prepared).raw
        if response.status < 300:
            self._proven = True
            return response
        raise self._diagnose(signer, response, _parse(self.read(response, reuse=content is None)))

    def ask(self, operation: str, expected: str, **params: Any) -> ElementTree.Element:
        """Send a request whose reply must be the XML document `expected`. Not every HTTP 200 is a success."""
        response = self.send(operation, **params)
        reply = _parse(self.read(response))
        if reply.tag == "Error":
            raise _refusal(response.status, reply)
        if reply.tag != expected:
            cut_short = not reply.tag and "html" not in response.headers.get("Content-Type", "")
            raise Fault("a reply that is not S3's", passing=cut_short, advice=_CHECK_ENDPOINT)
        return reply

    @staticmethod
    def read(response: Any, reuse: bool = True) -> bytes:
        """The body of a reply that holds no file."""
        try:
            with network():
                # After a refused upload the server may still be waiting for its body, so the pool must
                # not get the connection back alive, as it would at the end of urllib3's own `read`.
                body: bytes = (response if reuse else response._fp).read(_LARGEST_REPLY)
            if response._fp.length and len(body) < _LARGEST_REPLY:
                raise Fault(f"a reply that ended {response._fp.length} bytes early", passing=True)
            return body
        finally:
            discard(response)

    def _diagnose(self, signer: Signer, response: Any, reply: ElementTree.Element) -> Fault:
        fault = _refusal(response.status, reply)
        if fault.code == "NoSuchKey":
            self._proven = True
        region = response.headers.get("x-amz-bucket-region") or reply.findtext("Region")
        moved = response.status in (301, 302, 307, 400) and region and region != signer.region
        if moved:
            self._region, fault.passing = region, True
        if moved or fault.code in _EXPIRED_CODES:
            # A new session reads the environment and the credentials file afresh.
            self._drop(signer)
        return fault

    def _drop(self, signer: Signer) -> None:
        process = self._process()
        with process.lock:
            if process.signer is signer:
                process.signer = None

    def _process(self) -> _Process:
        return self._processes.get(os.getpid()) or self._processes.setdefault(os.getpid(), _Process())

    def _session(self, signer: Signer) -> Any:
        silence = (_SILENCE if self._proven or self.trust_endpoint else _SILENCE_AT_FIRST_CONTACT)[
            self.repeating
        ]
        silence = min(silence, max(self._timeout / 3, 1.0))
        process = self._process()
        with process.lock:
            if silence not in process.sessions:
                settings = signer.connection_settings(silence)
                if isinstance(verify := settings["verify"], str) and not os.path.exists(verify):
                    raise ConfigError(f"The CA bundle {verify!r} does not exist.")
                process.sessions[silence] = URLLib3Session(max_pool_connections=_CONNECTIONS, **settings)
            return process.sessions[silence]

    @contextmanager
    def _signing(self) -> Iterator[None]:
        """Sort the errors of finding credentials and of building a request."""
        try:
            with network():
                yield
        except (
            TypeError,
            ValueError,
            boto.ParamValidationError,
            boto.PartialCredentialsError,
            boto.ProfileNotFound,
        ) as error:
            reason = redact(str(error), self._options)
            raise ConfigError(
                f"Wrong storage_options or AWS settings for s3://{self._bucket}: {reason}"
            ) from None
        except (boto.BotoCoreError, boto.ClientError, RuntimeError) as error:
            # Once credentials have worked, this is an outage of whatever hands them out.
            self._process().signer = None
            text = f"no access: {error}"
            raise Fault(text, passing=self._proven, advice=_CHECK_KEYS) from None
