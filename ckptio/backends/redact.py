"""Keep credentials out of URLs and of other libraries' error messages."""

import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from urllib.parse import quote, unquote

from ckptio.errors import ConfigError

_SECRET_OPTION = re.compile(
    r"key|secret|token|pass|credential|auth|signature|connection_string", re.IGNORECASE
)
# Narrower, for names that are not known to be options: "?tokens=1B" and TOKENIZERS_PARALLELISM hold no secret.
_SECRET_WORD = (
    r"(?:key|key_?id|secret|token|pass|password|passwd|pwd|credentials?|auth|sig|signature|_string)"
)
_SECRET_VARIABLE = re.compile(rf"^(?!PWD$|OLDPWD$).*{_SECRET_WORD}$", re.IGNORECASE)
_SECRET_QUERY = re.compile(rf"\?(?:.*[&;?])?\s*[\w.-]*{_SECRET_WORD}\s*=", re.IGNORECASE | re.DOTALL)
_LONGEST_URL = 8192  # The patterns take too long on more.
_SHORTEST = 4  # Hiding a shorter value would shred the message.
# Narrower still, for a script's own config, in which "eos_token", "sort_key" and "first_pass" are no secrets.
_PLAINLY_SECRET = re.compile(
    r"(?:^|_)(?:password|passwd|passphrase|secret|credentials?|authorization|connection_string|apikey"
    r"|(?:api|access|secret|private|account|license|wandb|encryption|ssh)_key(?:_id)?"
    r"|(?:api|access|auth|bearer|refresh|session|security|sas|hf|hub|huggingface|github|gitlab|slack|bot)_token)$"
)
_SHORTEST_IN_DATA = 8  # A shorter credential, such as "test", may be in a config by chance.
_job_credentials: set[str] = set()
"""Those that the checkpointers of this process were given."""


def _login(end: str) -> re.Pattern[str]:
    """A pattern for the login in a URL. `end` has the characters that end a URL.

    A password may hold "@" or "/", and a user's name "@". A name with no password stays, as in
    abfs://container@account, except in a web address, where it is likely a token.
    """
    return re.compile(
        rf"(?<=://)[^/:\[{end}]*:(?!:[\w+.-]+://)(?:[^/{end}]*|(?!\d+/)[^@{end}]*)@"
        rf"|(?:(?<=http://)|(?<=https://))[^/{end}]*@",
        re.IGNORECASE,
    )


_LOGIN, _LOGIN_IN_TEXT = _login(""), _login(r"\s")
_QUERY = re.compile(r"\?[^=]*=.*", re.DOTALL)
_QUERY_IN_TEXT = re.compile(r"(://[^?\s]*)\?[^\s'\"]*=[^\s'\"]*")


def redact_url(url: str) -> str:
    """A URL without its login and its query. A path stays as it is."""
    return _QUERY.sub("", _LOGIN.sub("", url)) if "://" in url else url


def redact_name(name: str) -> str:
    """A file's name without a query that signs it, as the end of a web address may have."""
    query = _SECRET_QUERY.search(name)
    return name[: query.start()] if query else name


def redact_key(key: object) -> str:
    """A mapping's key up to where a value may begin: YAML reads {secret:VALUE} as one key."""
    return re.sub(r"(?s)([^\w.-]).+", r"\1...", str(key), count=1)


def is_secret_name(name: object) -> bool:
    return bool(_SECRET_OPTION.search(str(name)))


def is_secret_place(keys: Sequence[object]) -> bool:
    """Whether the keys that lead to a value in a script's config say that it is a credential."""
    in_storage_options = False
    for key in keys:
        if isinstance(key, str):
            if _is_plainly_secret(key) or (in_storage_options and is_secret_name(key)):
                return True
            in_storage_options = in_storage_options or key.endswith("storage_options")
    return False


@lru_cache(maxsize=4096)
def _is_plainly_secret(name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", name).lower()
    return bool(_PLAINLY_SECRET.search(words))


def is_credential(keys: Sequence[object], text: str) -> bool:
    """Whether a string in a script's config is a credential by its place, or is a URL with one."""
    if text and is_secret_place(keys):
        return True
    is_url = "://" in text and len(text) <= _LONGEST_URL and " " not in text
    return is_url and bool(_LOGIN.search(text) or _SECRET_QUERY.search(text))


def without_logins(text: str) -> str:
    """The text without the logins and the signed queries of its URLs. Other queries stay."""

    def clean(url: re.Match[str]) -> str:
        head = url[0][:_LONGEST_URL]
        return redact_name(_LOGIN.sub("", url[0])) if len(head) == len(url[0]) else redact_url(head)

    return re.sub(r"://\S+", clean, text)


def credentials_in(*settings: object) -> set[str]:
    """The credentials in options and URLs that are long enough to be recognised anywhere in data."""
    wholes = {
        spelling for secret in _secrets(settings, keys_too=False) for spelling in (secret, unquote(secret))
    }
    return {secret for secret in wholes if len(secret) >= _SHORTEST_IN_DATA}


def note_job_credentials(*settings: object) -> None:
    """Remember the credentials in a job's options and URLs, for `is_job_credential_in`."""
    global _job_credentials
    _job_credentials = _job_credentials | credentials_in(
        *settings
    )  # A new set: another thread may be reading.


def is_job_credential_in(text: str) -> bool:
    return any(secret in text for secret in _job_credentials)


def refuse_secret_query(url: str) -> None:
    """Raise if a URL has a credential in its query.

    This is for a storage that has no queries, and would put the credential in the names of its files.
    """
    if _SECRET_QUERY.search(url):
        raise ConfigError(
            "The URL has a credential after a '?', which this storage would take for a part of the folder's name. "
            "Put it in storage_options."
        )


def redact(text: str, *settings: object) -> str:
    """Make foreign text fit for a message: one printable line, without credentials.

    Those are looked for in `settings`, and where libraries find their own.
    """
    text = hide_secrets(text, *settings, *_ambient_settings())
    return "".join(char if char.isprintable() else " " for char in text).strip()


def hide_secrets(text: str, *settings: object) -> str:
    """The text without the credentials in `settings`, which are options and URLs, or in any URL that it has."""
    spellings = {spelling for secret in _secrets(settings) for spelling in _spellings(secret)}
    for spelling in sorted(spellings, key=len, reverse=True):
        text = text.replace(spelling, "***")
    return _QUERY_IN_TEXT.sub(r"\1", _LOGIN_IN_TEXT.sub("", text))


def _secrets(value: object, is_secret: bool = False, keys_too: bool = True) -> Iterator[str]:
    """The credentials in a setting, at any depth. `is_secret` says that a key above it named one."""
    if isinstance(value, Mapping):
        for name, inner in value.items():
            # In YAML's braces, what follows a comma in a password becomes a key with no value.
            if inner is None and keys_too:
                yield str(name)
            yield from _secrets(inner, is_secret or is_secret_name(name), keys_too)
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _secrets(inner, is_secret, keys_too)
    elif is_secret and not isinstance(value, bool | None):
        yield os.fsdecode(value) if isinstance(value, bytes) else str(value)
    elif isinstance(value, str):
        for login in _LOGIN.findall(value if "://" in value else f"://{value}"):
            yield login[:-1].split(":", 1)[-1]
        if query := _SECRET_QUERY.search(value):
            yield from re.findall(r"=([^&]*)", value[query.start() :])


def _ambient_settings() -> Iterator[object]:
    """Where libraries look for credentials of their own accord: the environment, and fsspec's settings."""
    for name, value in dict(os.environ).items():
        yield {"secret": value} if _SECRET_VARIABLE.search(name) else value
    by_protocol = getattr(sys.modules.get("fsspec.config"), "conf", {})
    yield from [settings for settings in by_protocol.values() if isinstance(settings, dict)]


def _spellings(secret: str) -> set[str]:
    """The ways in which a secret may appear in a message.

    Messages escape, wrap and cut a value at its odd characters, so the runs between those count too.
    """
    wholes = {secret, unquote(secret), quote(secret, safe="", errors="replace"), repr(secret)[1:-1]}
    runs = re.findall(r"[\w+/=.~-]+", secret, re.ASCII)
    return {spelling for spelling in (*wholes, *runs) if len(spelling) >= _SHORTEST}
