"""Send signed requests with urllib3, and repeat those that meet a transient error."""

import base64
import hashlib
import json
import logging
import os
import random
import threading
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar
from xml.etree import ElementTree

import tenacity
from botocore import exceptions as boto
from botocore.awsrequest import AWSPreparedRequest

from ckptio.backends.redact import redact
from ckptio.backends.s3.connections import new_session
from ckptio.backends.s3.faults import CHECK_ENDPOINT, CredentialsFault, Fault, network, parse, refusal
from ckptio.backends.s3.flow import Flow, Pinger
from ckptio.backends.s3.renewal import SignerKeeper
from ckptio.backends.s3.signer import Signer
from ckptio.errors import AccessDeniedError, CheckpointError, ConfigError, StorageError
from ckptio.threads import note_progress

T = TypeVar("T")
log = logging.getLogger(__name__)

FIRST_CONTACT = 3.0
"""Seconds to keep trying an endpoint or credentials that have never worked: they are most likely wrong."""
FIRST_LOOKUP = 10.0
"""The same for a source of credentials that fails. All ranks of a job ask it at once."""

# Seconds of silence after which a first try, and then a later one, is dropped.
_SILENCE_AT_FIRST_CONTACT = (4.0, 8.0)
_SILENCE = (20.0, 60.0)
_CONNECT_TIMEOUT = 4.0
"""Short, since the kernel's own tries come ever more rarely, and would miss the end of an outage."""
_PING_TIMEOUT = 2.0
_CONNECTIONS = 64
_REGION = "x-amz-bucket-region"
_LARGEST_REPLY = 64 << 20
_LONGEST_PAUSE = tenacity.wait_exponential(multiplier=0.05, max=2)
_JITTER = random.SystemRandom()  # The global generator is the training script's.
_SETTINGS_ERRORS = (
    TypeError,
    ValueError,
    boto.EndpointProviderError,
    boto.ParamValidationError,
    boto.PartialCredentialsError,
    boto.ProfileNotFound,
)
_SIGNING_ERRORS = (*_SETTINGS_ERRORS, boto.BotoCoreError, boto.ClientError, KeyError, OSError, RuntimeError)
"""The rest, and JSON that cannot be parsed, come from a source of credentials that fails or hands out nonsense."""


def discard(response: Any) -> None:
    """Give up a response, and its connection with it."""
    response.close()
    response.release_conn()


class _ProcessState:
    """The parts of a client that cannot cross a fork."""

    def __init__(self, signers: SignerKeeper, pinger: Pinger) -> None:
        self.signers = signers
        self.pinger = pinger
        self.lock = threading.Lock()
        self.session: Any = None


class S3Client:
    """Requests to one bucket. `send`, `ask` and `store` make one try, and belong inside `retrying`."""

    def __init__(self, options: Mapping[str, Any], bucket: str, timeout: float) -> None:
        self._options = options
        self._bucket = bucket
        self._timeout = timeout
        self.express = bucket.endswith(("--x-s3", "--xa-s3"))
        """Whether this is a directory bucket of S3 Express, or an access point of one."""
        self._region: str | None = None
        self._endpoint: str | None = None
        self._read_timeout: float | None = None
        self._tokens: deque[str] = deque(maxlen=4)
        """The last session tokens that were sent, wherever they came from. A refusal may quote one."""
        self._proven = False  # Whether endpoint and credentials have ever worked.
        self.trust_endpoint = False
        """Set it to wait out an outage even before the endpoint has ever answered."""
        # By process id. A forked child makes its own, and never touches its parent's locks and sockets.
        self._processes: dict[int, _ProcessState] = {}

    @property
    def repeating(self) -> bool:
        """Whether this thread is in a second or later try."""
        return Flow.current().retries > 0

    def retrying(self, what: str, once: Callable[[], T]) -> T:
        """Call `once` until it raises no transient `Fault`, or time is up. `what` completes "Cannot ..."."""
        with self.operation():
            result = self._until_it_works(what, once)
        note_progress()
        return result

    def operation(self) -> AbstractContextManager[None]:
        """Stands around the requests of one operation. `retrying` has it already."""
        return Flow(self._silence, self._process().pinger).as_current()

    def _until_it_works(self, what: str, once: Callable[[], T]) -> T:
        try:
            return once()
        except Fault as error:
            fault = error
        flow = Flow.current()
        started = time.monotonic()

        def seconds_left() -> float:
            # A long transfer was making progress until it broke, and a retry may get further still.
            return max(started, flow.progressed_at) + self._patience(fault) - time.monotonic()

        def again() -> T:
            nonlocal fault
            flow.begin_retry()
            if flow.retries.bit_count() == 1:  # Ever more rarely, or an outage would flood the log.
                log.info("Trying again to %s: %s", what, self._redact(fault))
            if not fault.status:  # What broke one connection may have silently broken the idle ones.
                self._close_idle_connections()
            try:
                return once()
            except Fault as error:
                if error.refuses_keys and fault.refuses_keys and not error.has_expired:
                    error.transient = False  # A new look-up has not helped.
                fault = error
                raise

        if fault.transient:
            try:
                return tenacity.Retrying(
                    retry=tenacity.retry_if_exception(lambda error: error is fault and fault.transient),
                    wait=lambda state: max(0, min(_JITTER.uniform(0, _LONGEST_PAUSE(state)), seconds_left())),
                    stop=lambda _: seconds_left() <= 0,
                    reraise=True,
                )(again)
            except Fault:
                pass
        spent = f" Gave up after {time.monotonic() - started:.0f} s of retries." if fault.transient else ""
        reason = self._redact(f"{self._endpoint or 'S3'} gave {fault}").rstrip(".")
        error_class = AccessDeniedError if fault.denied else StorageError
        raise error_class(f"Cannot {what}: {reason}.{spent} {fault.advice}".rstrip())

    def _patience(self, fault: Fault) -> float:
        """Seconds to keep trying after a fault. Few, if the endpoint or the credentials may just be wrong."""
        if self._proven or (not fault.denied and (fault.status or self.trust_endpoint)):
            return self._timeout
        source_has_failed = isinstance(fault, CredentialsFault) and not fault.denied
        return min(self._timeout, FIRST_LOOKUP if source_has_failed else FIRST_CONTACT)

    def _silence(self) -> float:
        """Seconds for which a connection of this try may be silent."""
        first, later = _SILENCE if self._proven or self.trust_endpoint else _SILENCE_AT_FIRST_CONTACT
        return self._read_timeout or self._capped(later if self.repeating else first)

    def _capped(self, seconds: float) -> float:
        """A time for one try that leaves room for others within the timeout."""
        return min(seconds, max(self._timeout / 3, 1.0))

    def _redact(self, text: object) -> str:
        return redact(str(text), self._options, {"token": list(self._tokens)})

    def signer(self) -> Signer:
        """This process's signer, which is made on first use, and again when its credentials are out of date."""
        return self._process().signers.current()

    def _new_signer(self) -> Signer:
        with self._signing():
            signer = Signer(self._options, self._bucket, self._region, self._timeout)
            if self._endpoint not in (None, signer.endpoint):
                # The environment names another store by now. Only the credentials are to be new.
                options = {**self._options, "endpoint_url": self._endpoint}
                signer = Signer(options, self._bucket, self._region, self._timeout)
        self._endpoint = signer.endpoint
        self._read_timeout = signer.read_timeout
        return signer

    def digest(self, pieces: Iterable[bytes | memoryview]) -> dict[str, str]:
        """The header by which the store checks a body. S3 Express refuses the one that all others know."""
        if self.express:
            crc = 0
            for piece in pieces:
                crc = zlib.crc32(piece, crc)
            return {"x-amz-checksum-crc32": base64.b64encode(crc.to_bytes(4)).decode()}
        md5 = hashlib.md5(usedforsecurity=False)
        for piece in pieces:
            md5.update(piece)
        return {"Content-MD5": base64.b64encode(md5.digest()).decode()}

    def send(
        self, operation: str, headers: Mapping[str, str] | None = None, body: Any = None, **params: Any
    ) -> Any:
        """The successful urllib3 response, with its body unread. `body` is bytes or an `Upload`."""
        signer = self.signer()
        response = self._exchange(self._session(signer), signer, operation, params, headers, body)
        if response.status < 300:
            self._note_accepted(signer)
            return response
        raise self._diagnose(signer, response, parse(self.read(response, reuse=not body)))

    def _note_accepted(self, signer: Signer) -> None:
        self._proven = True
        process = self._process()
        process.signers.accepted(signer)
        process.pinger.note_life()

    def _exchange(
        self,
        session: Any,
        signer: Signer,
        operation: str,
        params: Mapping[str, Any],
        headers: Mapping[str, str] | None = None,
        body: Any = None,
    ) -> Any:
        """Build, sign and send one request, and return the response whatever its status."""
        with self._signing(signer):
            request, request_signer = signer.build(operation, params)
            request.data = request.data if body is None else body
            extra = dict(headers or {})
            if isinstance(request.data, bytes) and request.data:
                extra |= self.digest([request.data])
            if request.method in ("PUT", "POST"):
                extra["Content-Length"] = str(len(request.data or b""))
            for name, value in extra.items():
                del request.headers[name]
                request.headers[name] = value
            signer.sign(operation, request, request_signer)

        signed = dict(request.headers.items())
        token = request.headers.get("X-Amz-Security-Token")
        if token and token not in list(self._tokens):
            self._tokens.append(token)
        content = request.data or None
        if hasattr(content, "read"):
            content = iter(request.data)
            if self.repeating:
                # A server that refuses in mid-upload resets the connection, and its reason is lost.
                signed["Expect"] = b"100-continue"
        prepared = AWSPreparedRequest(request.method, request.url, signed, content, stream_output=True)
        with network():
            return session.send(prepared).raw

    def ask(self, operation: str, expected: str, **params: Any) -> ElementTree.Element:
        """Send a request whose reply must be the XML document `expected`."""
        response = self.send(operation, **params)
        reply = self._reply(response)
        if reply.tag != expected:
            cut_short = not reply.tag and "html" not in response.headers.get("Content-Type", "")
            raise Fault("a reply that is not S3's", transient=cut_short, advice=CHECK_ENDPOINT)
        return reply

    def store(self, operation: str, headers: Mapping[str, str] | None, body: Any, **params: Any) -> str:
        """Send a file or a part of one, and give the ETag that shows that a store has taken it."""
        response = self.send(operation, headers, body, **params)
        self._reply(response)
        if "ETag" not in response.headers:
            raise Fault("a reply that is not S3's", transient=False, advice=CHECK_ENDPOINT)
        return str(response.headers["ETag"])

    def _reply(self, response: Any) -> ElementTree.Element:
        """Parse a reply with a good status. It may still hold an error: not every HTTP 200 is a success."""
        reply = parse(self.read(response))
        if reply.tag == "Error":
            raise refusal(response.status, reply)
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
                raise Fault(f"a reply that ended {response._fp.length} bytes early", transient=True)
            return body
        finally:
            discard(response)

    def _diagnose(self, signer: Signer, response: Any, reply: ElementTree.Element) -> Fault:
        """The fault in an error reply. If a new region or new credentials may help, the next try gets them."""
        fault = refusal(response.status, reply)
        if fault.code == "NoSuchKey":
            self._note_accepted(signer)
        region = response.headers.get(_REGION) or reply.findtext("Region")
        if fault.redirected and not region:
            # Not every redirect names the region. The answer to this request does, even when it is a refusal.
            located = self._exchange(self._session(signer), signer, "HeadBucket", {})
            self.read(located)
            region = located.headers.get(_REGION)
        moved = (fault.redirected or fault.status == 400) and region and region != signer.region
        if moved:
            self._region = region
            self._endpoint = None  # It may have the region in its name.
            self._process().signers.forget(signer)
            fault.transient = True
        elif fault.refuses_keys and (fault.has_expired or not signer.has_fixed_keys):
            self._process().signers.refused(signer)
            fault.transient = True
        return fault

    def _process(self) -> _ProcessState:
        return self._processes.get(os.getpid()) or self._processes.setdefault(
            os.getpid(), _ProcessState(SignerKeeper(self._new_signer), Pinger(self._ping))
        )

    def _session(self, signer: Signer) -> Any:
        """This process's connection pool."""
        process = self._process()
        with process.lock:
            if process.session is None:
                settings = signer.connection_settings(self._capped(_CONNECT_TIMEOUT))
                if isinstance(verify := settings["verify"], str) and not os.path.exists(verify):
                    raise ConfigError(f"The CA bundle {verify!r} does not exist.")
                process.session = new_session(max_pool_connections=_CONNECTIONS, **settings)
            return process.session

    def _close_idle_connections(self) -> None:
        if session := self._process().session:
            session.close()

    def _ping(self) -> bool:
        """Whether the store answers soon on a new connection, be it with a refusal."""
        try:
            with Flow(lambda: _PING_TIMEOUT).as_current():
                signer = self.signer()
                session = new_session(**{**signer.connection_settings(0), "timeout": _PING_TIMEOUT})
                discard(self._exchange(session, signer, "HeadBucket", {}))
        except (Fault, CheckpointError):
            return False
        return True

    @contextmanager
    def _signing(self, signer: Signer | None = None) -> Iterator[None]:
        """Sort the errors of finding credentials, and of building a request with `signer`."""
        try:
            yield
        except _SIGNING_ERRORS as error:
            if isinstance(error, _SETTINGS_ERRORS) and not isinstance(error, json.JSONDecodeError):
                reason = self._redact(error)
                raise ConfigError(
                    f"Wrong storage_options or AWS settings for s3://{self._bucket}: {reason}"
                ) from None
            if signer:
                self._process().signers.refused(signer)
            raise CredentialsFault(error) from None
