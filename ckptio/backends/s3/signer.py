"""Have s3fs's client build and sign requests, and send none of them.

Endpoint, addressing style, credentials and their refresh, and `s3_additional_kwargs` are therefore exactly
what s3fs would use. Signatures travel in headers, so no URL is a secret.
"""

import asyncio
import difflib
import functools
import inspect
import logging
import os
import socket
from collections.abc import Coroutine, Mapping
from contextvars import ContextVar
from typing import Any, TypeVar
from urllib.parse import quote

from aiobotocore.session import AioSession
from botocore import xform_name
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.loaders import create_loader
from botocore.utils import get_environ_proxies
from s3fs import S3FileSystem

from ckptio.backends.redact import redact, redact_key
from ckptio.backends.s3.internals import check_file_system
from ckptio.errors import ConfigError

T = TypeVar("T")

# These run once per file, and building one costs several times more than signing it. Each is built once,
# for a stand-in key.
_PER_FILE = ("GetObject", "PutObject")
_CREDENTIALS = {"x-amz-security-token": "The session token", "authorization": "The access key or the region"}
_STAND_IN = "ckptio-key"
_UNSIGNED_PAYLOAD = Config(s3={"payload_signing_enabled": False})
_FSSPEC_OPTIONS = ("skip_instance_cache", "use_listings_cache", "listings_expiry_time", "max_paths")

# Parsing the S3 service model is most of the cost of a client, so sessions share one parsed copy.
_loader = functools.cache(create_loader)

# At level DEBUG these print the session token, an endpoint's password, and the keys that a role is given.
_is_our_call = ContextVar("ckptio_signing", default=False)
for _name in (
    "botocore.auth",
    "botocore.endpoint",
    "botocore.parsers",
    "botocore.regions",
    "aiobotocore.regions",
):
    logging.getLogger(_name).addFilter(
        lambda record: record.levelno > logging.DEBUG or not _is_our_call.get()
    )
# At any level, these may quote what a source of credentials has answered.
for _name in ("botocore.credentials", "botocore.utils", "aiobotocore.credentials", "aiobotocore.utils"):
    logging.getLogger(_name).addFilter(lambda record: not (_is_our_call.get() and _quotes_source(record)))


def _quotes_source(record: logging.LogRecord) -> bool:
    return record.levelno <= logging.DEBUG or bool(record.exc_info)


class _Built(Exception):
    """Carries a request out of botocore before it is sent."""


def _intercept(params: dict[str, Any], request_signer: Any, **_: Any) -> None:
    """A botocore event handler that stops a request once it is built."""
    raise _Built(params, request_signer)


def filesystem(options: Mapping[str, Any]) -> Any:
    """An `S3FileSystem` of the caller's own, not yet connected."""
    _check_options(options)
    try:
        fs = S3FileSystem(**{**options, "skip_instance_cache": True, "asynchronous": False})
    except (KeyError, TypeError, ValueError) as error:
        raise ConfigError(f"storage_options: {redact(str(error), options)}") from None
    check_file_system(fs)
    return fs


def _check_options(options: Mapping[str, Any]) -> None:
    """Refuse an option that s3fs does not have, with a hint at the one that was meant."""
    named = {*inspect.signature(S3FileSystem.__init__).parameters, *inspect.signature(AioSession).parameters}
    known = sorted((named | set(_FSSPEC_OPTIONS)) - {"self", "kwargs"})
    for name in options:
        if name in known:
            continue
        if options[name] is None:
            raise _unknown_key_error("it")
        nested = ["client_kwargs: {region_name: ...}", "client_kwargs: {verify: ...}"]
        close = [place for place in nested if f"{{{name}" in place]
        close += difflib.get_close_matches(str(name).removeprefix("aws_"), known, 1)
        hint = f"Did you mean {close[0]}?" if close else "It takes key, secret, endpoint_url and others."
        raise ConfigError(f"storage_options: s3fs has no option {redact_key(name)!r}. {hint}")
    for name in ("client_kwargs", "config_kwargs", "s3_additional_kwargs"):
        if not isinstance(options.get(name), Mapping | None):
            raise ConfigError(f"storage_options: {name} must be a mapping.")


def _unknown_key_error(where: str) -> ConfigError:
    """The error for an unknown key with no value.

    The key is not shown: in YAML's braces, what follows a comma in a secret becomes such a key.
    """
    return ConfigError(
        f"storage_options: {where} has an unknown key with no value. In YAML, quote a value that holds a comma."
    )


def _check_names(extra: Mapping[str, Any], model: Any) -> None:
    """Refuse unknown names in `s3_additional_kwargs`.

    s3fs would drop them, so a misspelt encryption setting would mean no encryption.
    """
    if extra:
        shapes = (model.operation_model(operation).input_shape for operation in model.operation_names)
        known = {name for shape in shapes if shape for name in shape.members}
        for name in extra.keys() - known:
            if extra[name] is None:
                raise _unknown_key_error("s3_additional_kwargs")
            hint = "".join(
                f" Did you mean {close}?" for close in difflib.get_close_matches(str(name), known, 1)
            )
            raise ConfigError(
                f"storage_options: s3_additional_kwargs has {redact_key(name)!r}, unknown to S3.{hint}"
            )


def _as_tuple(value: Any) -> Any:
    """A list as a tuple. YAML and the agent have lists, but botocore takes a certificate and key only as a tuple."""
    return tuple(value) if isinstance(value, list) else value


class Signer:
    """One s3fs session for one bucket. It does not survive a fork."""

    def __init__(self, options: Mapping[str, Any], bucket: str, region: str | None, timeout: float) -> None:
        self._fs = fs = filesystem(options)
        self._bucket = bucket
        # Making a client is CPU work, which a short `timeout` must not take for an outage.
        self._timeout = max(timeout, 5)
        self._templates: dict[str, tuple[dict[str, Any], Any]] = {}
        if region:
            fs.client_kwargs = {**fs.client_kwargs, "region_name": region}
        fs.cache_regions = False
        if fs.session is None:
            fs.session = AioSession(**fs.kwargs)
            fs.session.register_component("data_loader", _loader(fs.session.get_config_variable("data_path")))
        self._client = self._run(fs.set_session())
        meta = self._client.meta
        _check_names(fs.s3_additional_kwargs, meta.service_model)
        self.region: str = meta.region_name
        self.endpoint: str = meta.endpoint_url
        self.wants_checksums = "ChecksumAlgorithm" in fs.s3_additional_kwargs
        self.has_fixed_keys = bool(options.get("key") or options.get("anon"))
        """Whether a new signer would sign just as this one does."""
        self.read_timeout: float | None = fs.config_kwargs.get("read_timeout")
        self._signs_payloads = (meta.config.s3 or {}).get("payload_signing_enabled")

    def connection_settings(self, connect_timeout: float) -> dict[str, Any]:
        """The arguments of botocore's HTTP session. The user's own timeout goes before `connect_timeout`."""
        config = self._client.meta.config
        verify = self._fs.client_kwargs.get("verify")
        if verify is None:
            bundle = self._fs.session.get_config_variable("ca_bundle")
            verify = bundle or os.environ.get("REQUESTS_CA_BUNDLE", True)
        # With Nagle's algorithm, a small body waits 40 ms for the acknowledgement of its headers.
        sockets = [(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)]
        if config.tcp_keepalive:
            sockets.append((socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1))
        return {
            "verify": verify,
            "proxies": get_environ_proxies(self.endpoint) if config.proxies is None else config.proxies,
            "proxies_config": {
                name: _as_tuple(value) for name, value in (config.proxies_config or {}).items()
            },
            "client_cert": _as_tuple(config.client_cert),
            "socket_options": sockets,
            "timeout": self._fs.config_kwargs.get("connect_timeout") or connect_timeout,
        }

    def build(self, operation: str, params: Mapping[str, Any]) -> tuple[Any, Any]:
        """An unsigned `AWSRequest`, and botocore's signer for it, which `sign` takes."""
        if operation in _PER_FILE:
            if operation not in self._templates:
                self._templates[operation] = self._run(self._build(operation, {"Key": _STAND_IN}))
            built, request_signer = self._templates[operation]
            before, _, after = built["url"].rpartition(_STAND_IN)
            url = before + quote(params["Key"], safe="/~") + after
        else:
            built, request_signer = self._run(self._build(operation, params))
            url = built["url"]
        request = AWSRequest(built["method"], url, built["headers"], built["body"])
        # botocore has planned a checksum by now, and would sign for a body that is framed to carry it.
        request.context = {**built["context"], "checksum": {}}
        return request, request_signer

    def sign(self, operation: str, request: Any, request_signer: Any) -> None:
        """Add the signature. A streamed body is hashed only if the user has asked for that."""
        if hasattr(request.data, "read") and not self._signs_payloads:
            request.context["client_config"] = _UNSIGNED_PAYLOAD
        self._run(request_signer.sign(operation, request))
        for name, value in request.headers.items():
            # The HTTP library would refuse it too, and quote it.
            if isinstance(value, str) and ("\n" in value or "\r" in value):
                raise ConfigError(
                    f"{_CREDENTIALS.get(name.lower(), f'The header {name}')} for s3://{self._bucket} has a line "
                    "break in it. If it was read from a file, strip the end of the line."
                )

    async def _build(self, operation: str, params: Mapping[str, Any]) -> tuple[dict[str, Any], Any]:
        """Call the operation on s3fs's client, and catch its request before it is sent."""
        meta = self._client.meta
        accepted = meta.service_model.operation_model(operation).input_shape.members.keys()
        extra = {**self._fs.s3_additional_kwargs, **self._fs.req_kw}
        extra = {name: extra[name] for name in (extra.keys() & accepted) - {"ChecksumAlgorithm"}}
        # By name, since the client must still send what it needs itself, such as S3 Express's CreateSession.
        meta.events.register_last(f"before-call.s3.{operation}", _intercept, unique_id=f"ckptio-{operation}")
        try:
            await getattr(self._client, xform_name(operation))(**{**extra, **params}, Bucket=self._bucket)
        except _Built as built:
            return built.args[0], built.args[1]
        raise ConfigError(f"An event handler of the session in storage_options answered {operation} itself.")

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on fsspec's event loop, and wait for it with a deadline."""

        async def as_our_call() -> T:
            _is_our_call.set(True)  # For this task alone.
            return await work

        future = asyncio.run_coroutine_threadsafe(as_our_call(), self._fs.loop)
        try:
            return future.result(self._timeout)
        finally:
            future.cancel()
