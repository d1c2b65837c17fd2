"""Bytes in and out of a storage. This is the only layer that looks at the scheme of a URL.

`contract` says what a backend must do, `testing` checks that, and `registry` chooses one for a URL. The built-in
ones are `posix`, `s3` and `generic`.
"""

from ckptio.backends.contract import Backend, Chunks, Item, Stream
from ckptio.backends.registry import open_backend
from ckptio.threads import note_progress

__all__ = ["Backend", "Chunks", "Item", "Stream", "note_progress", "open_backend"]
