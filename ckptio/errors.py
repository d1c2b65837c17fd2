"""Every error that ckptio raises on purpose."""

from collections.abc import Iterable


class CheckpointError(Exception):
    """The base class. Raised itself for a value that cannot be stored, and for a newer format."""


class ConfigError(CheckpointError):
    """An option, an argument, a URL or a YAML file is wrong."""


class NotFoundError(CheckpointError):
    """The storage answered, and the run, step or file is not there."""


class PrunedError(NotFoundError):
    """A checkpoint was deleted while it was being read. The run probably has a newer one."""


class AlreadyExistsError(CheckpointError):
    """The URL holds checkpoints that this job did not write or resume from."""


class CorruptError(CheckpointError):
    """A part of a committed checkpoint is missing, or is not what was written."""


class StateMismatchError(CheckpointError):
    """The checkpoint is undamaged, but does not fit the state that it should restore."""


class StorageError(CheckpointError):
    """The storage failed or refused: an outage, a denied permission, a full disk, a missing bucket."""


class AccessDeniedError(StorageError):
    """The storage has answered, and refuses these credentials or this user."""


class CoordinationError(CheckpointError):
    """Ranks disagree, or a rank or an agent is absent."""


class MissedDeadlineError(CoordinationError):
    """A rank did not come in time. It gets the same error when it does come, and the ranks can then go on."""


class TornSnapshotError(CheckpointError):
    """A snapshot was dropped, since a tensor changed between the call and its copy. Only its future raises this."""


def sendable(text: str) -> str:
    """A path need not be valid Unicode, but a message between processes must be."""
    return text.encode(errors="backslashreplace").decode()


def describe(error: BaseException) -> tuple[str, str]:
    """Turn an error into a class name and a message, to send to another process."""
    if isinstance(error, CheckpointError):
        return next(c for c in type(error).__mro__ if c.__module__ == __name__).__name__, sendable(str(error))
    return CheckpointError.__name__, sendable(f"{type(error).__name__}: {error}")


def rebuild(name: str, message: str) -> CheckpointError:
    """The reverse of `describe`."""
    error_class: type[CheckpointError] = globals().get(name, CheckpointError)
    return error_class(message)


def listed(items: Iterable[object], most: int = 8) -> str:
    """Name the first few of a collection's items, for a message."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
