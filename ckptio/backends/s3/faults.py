"""Why a request to S3 failed, and whether another try may succeed."""

import http.client
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from xml.etree import ElementTree

import urllib3
from botocore import exceptions as boto

# 520 to 524 come from Cloudflare, in front of R2.
_TRANSIENT_STATUSES = {408, 429, 500, 502, 503, 504, 509, *range(520, 525)}
_TRANSIENT_CODES = {
    "BadDigest",
    "ConditionalRequestConflict",
    "IncompleteBody",
    "InternalError",
    "KMS.KMSInternalException",
    "KMS.ThrottlingException",
    "OperationAborted",
    "PriorRequestNotComplete",
    "RequestLimitExceeded",
    "RequestThrottled",
    "RequestTimeout",
    "ServiceUnavailable",
    "SlowDown",
    "Throttling",
    "ThrottlingException",
    "XAmzContentSHA256Mismatch",
}
_EXPIRED_CODES = {"ExpiredToken", "InvalidToken", "InvalidTokenId", "TokenRefreshRequired"}
_REFUSED_KEY_CODES = {"AccessDenied", "InvalidAccessKeyId", "SignatureDoesNotMatch", *_EXPIRED_CODES}
_NETWORK_ERRORS = (
    OSError,
    http.client.HTTPException,
    urllib3.exceptions.HTTPError,
    boto.ConnectionError,
    boto.HTTPClientError,
)
CHECK_KEYS = "Check the credentials: the AWS_* variables, the profile, or key and secret in storage_options."
CHECK_ENDPOINT = "Check the endpoint and the network."
_ADVICE = {
    "AccessDenied": "The credentials need s3:ListBucket, s3:GetObject, s3:PutObject and s3:DeleteObject.",
    "InvalidAccessKeyId": CHECK_KEYS,
    "NoSuchBucket": "Create the bucket, or correct the URL.",
    "RequestTimeTooSkewed": "Set this machine's clock.",
    "SignatureDoesNotMatch": CHECK_KEYS,
    **dict.fromkeys(_EXPIRED_CODES, "Renew the credentials."),
}


class Fault(Exception):
    """One try that failed.

    `transient` says that another may succeed. `denied` says that this is no outage: the store has refused the
    credentials, there are none, or it has no such bucket.
    """

    def __init__(
        self,
        text: str,
        *,
        transient: bool,
        denied: bool = False,
        advice: str = "",
        status: int = 0,
        code: str = "",
    ) -> None:
        super().__init__(text)
        self.transient = transient
        self.denied = denied
        self.advice = advice
        self.status = status
        """The HTTP status, or 0 if the store gave none."""
        self.code = code

    @property
    def refuses_keys(self) -> bool:
        """Whether the store might accept other credentials."""
        return self.denied and self.status > 0 and self.code != "NoSuchBucket"

    @property
    def has_expired(self) -> bool:
        """Whether the credentials are too old, so that someone may be about to renew them."""
        return self.code in _EXPIRED_CODES

    @property
    def unsupported(self) -> bool:
        return self.status == 501 or self.code == "NotImplemented"

    @property
    def redirected(self) -> bool:
        """Whether the bucket is elsewhere. The code comes for a region that accounts must opt in to."""
        return self.status in (301, 302, 307) or self.code == "IllegalLocationConstraintException"


class CredentialsFault(Fault):
    """A try that did not reach the store, since the source of the credentials gave none."""

    def __init__(self, error: Exception) -> None:
        text = str(error) if isinstance(error, boto.BotoCoreError) else f"{type(error).__name__}: {error}"
        if isinstance(
            error, boto.CredentialRetrievalError
        ):  # It quotes the source, which may have printed keys.
            text = f"the source of the credentials ({error.kwargs['provider']}) has failed. Run it to see why"
        denied = isinstance(error, boto.NoCredentialsError)
        if isinstance(error, boto.ClientError):  # As for a role that may not be assumed.
            denied = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode") == 403
        # Finding none may pass too: botocore takes a metadata service that fails for one that is not there.
        super().__init__(f"no access: {text}", transient=True, denied=denied, advice=CHECK_KEYS)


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
            raise Fault(str(cause), transient=False, advice=advice) from None
        cause = error if isinstance(cause, Fault) or not isinstance(cause, _NETWORK_ERRORS) else cause
        raise Fault(f"{type(cause).__name__}: {cause}", transient=True, advice=CHECK_ENDPOINT) from None


def parse(body: bytes) -> ElementTree.Element:
    """An XML reply without its namespaces. What is not XML gives an element with no tag."""
    try:
        root = ElementTree.fromstring(body.lstrip())
    except (ElementTree.ParseError, LookupError, ValueError):
        return ElementTree.Element("")
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
    return root


def refusal(status: int, reply: ElementTree.Element) -> Fault:
    """The fault that a store's error reply stands for."""
    code = reply.findtext("Code", "")
    transient = status in _TRANSIENT_STATUSES or code in _TRANSIENT_CODES or (status, code) == (409, "")
    text = f"HTTP {status} {code}: {reply.findtext('Message', '')}"[:400].rstrip(": .")
    advice = _ADVICE.get(code, "" if code else CHECK_ENDPOINT)
    denied = not transient and (status in (401, 403) or code in _REFUSED_KEY_CODES or code == "NoSuchBucket")
    transient = transient or code in _EXPIRED_CODES
    return Fault(text, transient=transient, denied=denied, advice=advice, status=status, code=code)
