"""Move a file's bytes between the caller's memory and a socket, with no copy in between."""

import re
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

from ckptio.backends.contract import Chunks
from ckptio.backends.s3.client import S3Client, discard
from ckptio.backends.s3.faults import Fault, network
from ckptio.errors import NotFoundError
from ckptio.threads import not_as_progress

_RECEIVE_SIZE = 1 << 20
"""The most bytes that a download asks for again after a fault."""
_CONTENT_RANGE = re.compile(r"bytes (\d{1,20})-(\d{1,20})/(\d{1,20})?")


class Download:
    """A `Stream` over a range of an object. After a transient error it asks for the rest only."""

    def __init__(self, client: S3Client, key: str, url: str, start: int, stop: int) -> None:
        self._client = client
        self._key = key
        self._url = url
        self._position = start
        self._stop = max(start, stop)
        self._response: Any = None
        self._etag: str | None = None
        self._own_memory = memoryview(b"")
        self.total: int | None = None
        """The size of the whole object, if the store has said it."""
        client.retrying(f"read {url}", self._request)

    @property
    def left(self) -> int:
        return self._stop - self._position

    def take(self, count: int, into: memoryview | None = None) -> memoryview:
        count = min(count, self.left)
        if into is None:
            if len(self._own_memory) < count:
                self._own_memory = memoryview(bytearray(count))
            into = self._own_memory
        room = into.cast("B")[:count] if count else memoryview(b"")
        while room:
            received = self._client.retrying(f"read {self._url}", partial(self._receive, room))
            room = room[received:]
        return into if into.nbytes == count else into[:count]

    def close(self) -> None:
        response, self._response = self._response, None
        if response is None:
            return
        if response._fp.length == 0:
            response.release_conn()
        else:
            discard(response)

    def _receive(self, room: memoryview) -> int:
        """One try at reading some bytes into `room`. Returns how many came."""
        if self._response is None:
            self._request()
        try:
            with network():
                # urllib3's own `readinto` reads into new memory and copies; the response under it does not.
                count: int = self._response._fp.readinto(room[:_RECEIVE_SIZE])
            if not count:
                raise Fault(f"a reply that ended {self.left} bytes early", transient=True)
        except Fault:
            discard(self._response)
            self._response = None
            raise
        self._position += count
        return count

    def _request(self) -> None:
        """One try at asking for the rest of the range. A later answer must be of the same version of the file."""
        # HTTP has no empty range, and a missing file must still be noticed.
        wanted = f"bytes={self._position}-{max(self._position, self._stop - 1)}"
        try:
            response = self._client.send("GetObject", {"Range": wanted}, Key=self._key)
        except Fault as fault:
            if fault.code == "NoSuchKey":
                raise NotFoundError(f"{self._url} does not exist.") from None
            if fault.status != 416 or self._etag is not None:
                raise
            self._stop = self._position  # The range starts at or beyond the file's end.
            return
        try:
            end = self._end_of(response)
            etag = response.headers.get("ETag", "")
            if self._etag is None:
                self._etag = etag
                self._stop = min(self._stop, end)
            elif etag != self._etag:
                raise Fault("another version of the file: it was replaced during the read", transient=False)
        except Fault:
            discard(response)
            raise
        self._response = response

    def _end_of(self, response: Any) -> int:
        """Where the bytes of a response end in the file. Raises if they start at the wrong place."""
        given = _CONTENT_RANGE.match(response.headers.get("Content-Range", ""))
        if given and int(given[1]) == self._position:
            self.total = int(given[3]) if given[3] else None
            return max(int(given[2]) + 1, self._position)
        # A server may answer with the whole file instead.
        size: int | None = response.length_remaining if response.status == 200 and not given else None
        if size is not None and (self._position == 0 or size <= self._position):
            return max(size, self._position)
        raise Fault("other bytes than the range that was asked for", transient=False)


class SourceFailed(BaseException):
    """Carries an error of the caller's `chunks` past the HTTP libraries, which would take it for theirs."""


class UploadSource:
    """The bytes of a file. Ranges that follow each other share one run through `chunks`."""

    def __init__(self, size: int, chunks: Chunks) -> None:
        self._size = size
        self._chunks = chunks
        self._iterator: Iterator[memoryview] | None = None
        self._position = 0
        self._chunk = memoryview(b"")
        """What is left of the current chunk."""
        self._furthest = 0

    def between(self, start: int, stop: int) -> Iterator[memoryview]:
        """The bytes from `start` up to `stop`. Going back, as a retry does, starts `chunks` over."""
        try:
            if self._iterator is None or self._position > start:
                self._iterator = iter(self._chunks())
                self._position = 0
                self._chunk = memoryview(b"")
            while self._position < stop:
                if not self._chunk and not self._advance():
                    raise ValueError(f"Got {self._position} bytes for a file of {self._size}.")
                skipping = self._position < start
                count = (start if skipping else stop) - self._position
                piece, self._chunk = self._chunk[:count], self._chunk[count:]
                self._position += len(piece)
                if not skipping:
                    yield piece
            # The caller's generator may have work to do after its last chunk.
            if stop == self._size and (self._chunk or self._advance()):
                raise ValueError(f"Got more than {self._size} bytes for a file of that size.")
        except Exception as error:
            raise SourceFailed(error) from None

    def _advance(self) -> bool:
        """Take the next chunk that is not empty. False at the end."""
        # The chunks may come from a storage, whose progress would else hide an outage of this one.
        with not_as_progress() if self._position < self._furthest else nullcontext():
            for chunk in self._iterator or ():
                if chunk.nbytes:
                    self._chunk = chunk.cast("B")
                    self._furthest = max(self._furthest, self._position + len(self._chunk))
                    return True
        return False


class Upload:
    """The body of one request: an iterable for urllib3, and enough of a file for botocore to hash it."""

    def __init__(self, source: UploadSource, start: int, stop: int) -> None:
        self._source = source
        self._start = start
        self._stop = stop
        self._reading = iter(self)

    def __iter__(self) -> Iterator[memoryview]:
        return self._source.between(self._start, self._stop)

    def __len__(self) -> int:
        return self._stop - self._start

    def read(self, _size: int) -> memoryview | bytes:
        return next(self._reading, b"")

    def tell(self) -> int:
        return 0

    def seek(self, _position: int) -> None:
        self._reading = iter(self)
