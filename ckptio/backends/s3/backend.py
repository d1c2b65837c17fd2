"""The backend contract as S3 operations."""

import builtins
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, suppress
from functools import partial
from typing import Any, Literal
from urllib.parse import unquote_plus

from ckptio.backends.contract import Backend, Chunks, Item, Stream
from ckptio.backends.s3.client import S3Client
from ckptio.backends.s3.faults import Fault
from ckptio.backends.s3.signer import filesystem
from ckptio.backends.s3.transfer import Download, SourceFailed, Upload, UploadSource
from ckptio.errors import ConfigError, NotFoundError, StorageError
from ckptio.threads import note_progress

_BUCKET = re.compile(r"[\w.-]{1,255}|arn:aws[\w:/.-]+", re.ASCII)
_MOST_PARTS = 10_000
_MOST_DELETIONS = 1000
_LARGEST_PROBE = 64 << 10  # A store that refuses a larger body may reset the connection, and give no reason.

# An unfinished multipart upload shows in no listing, and MinIO finds one only by its exact key. So an empty
# object, named this and then the file's name, lies beside each upload until it has ended.
_UPLOADING = ".ckptio-uploading."


class S3Backend(Backend):
    """A prefix in a bucket. `options` are those of `s3fs.S3FileSystem`."""

    threads = 8
    read_size = 32 << 20
    notes_progress = True

    multipart_above = 2 << 30
    part_size = 512 << 20

    def __init__(self, url: str, options: Mapping[str, Any], timeout: float) -> None:
        path = url.partition("://")[2].rstrip("/")
        fs = filesystem(options)
        bucket = fs.split_path(path)[0] if path.startswith("arn:") else path.partition("/")[0]
        if not bucket:
            raise ConfigError("The S3 URL names no bucket. Write it as s3://bucket/run.")
        if not _BUCKET.fullmatch(bucket):
            raise ConfigError(
                "The S3 URL must start with a bucket's name, as in s3://bucket/run. An endpoint and "
                "credentials belong in storage_options or in the AWS_* variables."
            )
        self.url = f"s3://{path}"
        names = path[len(bucket) :].split("/")[1:]
        if {"", ".", ".."} & set(names) or not path.isprintable():
            raise ConfigError(f"{self.url!r} has an empty, '.' or '..' part, or an unprintable character.")
        self._prefix = "".join(f"{name}/" for name in names)
        self._client = S3Client(options, bucket, timeout)
        self._condition: Literal["honours", "ignores", "refuses"] | None = None
        """What the store does about If-None-Match, once that has been seen."""
        self._needs_md5 = False

    def list(self, folder: str = "") -> Sequence[Item]:
        return [item for item in self._listing(folder) if not item.name.startswith(_UPLOADING)]

    def get(self, path: str, limit: int) -> bytes:
        with self.open(path, 0, limit) as stream:
            return bytes(stream.take(limit))

    def size(self, path: str) -> int:
        with closing(Download(self._client, self._prefix + path, f"{self.url}/{path}", 0, 1)) as first:
            first.take(1)
        return super().size(path) if first.total is None else first.total

    def open(self, path: str, start: int, stop: int) -> AbstractContextManager[Stream]:
        return closing(Download(self._client, self._prefix + path, f"{self.url}/{path}", start, stop))

    def write(self, path: str, size: int, chunks: Chunks) -> None:
        # An agent's first request is an upload, to a URL that its trainer has already tried.
        self._client.trust_endpoint = True
        source = UploadSource(size, chunks)
        try:
            if size > self.multipart_above:
                self._write_parts(path, size, source)
            elif size:
                self._upload(path, "PutObject", Upload(source, 0, size))
            else:
                self._put_small(path, b"".join(source.between(0, 0)))
            return
        except SourceFailed as failure:
            error = failure.args[0]
        raise error  # Outside the handler, so that the caller gets it without our wrapper as its context.

    def create(self, path: str, data: bytes) -> bool:
        # Until the store has been seen to honour the condition, the reads before and after are all that
        # guards a file. A later try always reads first: a write or a refusal may have lost its reply.
        def has_data() -> bool | None:
            """`None` if the path is free."""
            try:
                return self.get(path, len(data) + 1) == data
            except NotFoundError:
                return None

        def once() -> bool:
            must_look_first = self._condition != "honours" or self._client.repeating
            if must_look_first:
                if (matches := has_data()) is not None:
                    return matches
                if not self._client.repeating:  # Else a store that takes no writes would seem to move on.
                    note_progress()
            if self._put_if_absent(path, data):
                note_progress()
                if self._condition is None and len(data) <= _LARGEST_PROBE:
                    # Write it again, to see whether the store refuses that.
                    self._condition = "ignores" if self._put_if_absent(path, data) else "honours"
                if self._condition == "honours":
                    return True
            if (matches := has_data()) is None:
                raise Fault("no such file right after it was written", transient=True)
            return matches

        return self._client.retrying(f"create {self.url}/{path}", once)

    def delete(self, paths: Sequence[str]) -> None:
        for first in range(0, len(paths), _MOST_DELETIONS):
            batch = paths[first : first + _MOST_DELETIONS]
            self._client.retrying(f"delete from {self.url}", partial(self._delete_once, batch))

    def delete_folder(self, folder: str) -> None:
        """Abort the uploads that a dead writer left in an otherwise empty folder."""
        names = [item.name for item in self._listing(folder)]
        if all(name.startswith(_UPLOADING) for name in names):
            for name in names:
                path = f"{folder}/{name.removeprefix(_UPLOADING)}".lstrip("/")
                self._client.retrying(f"abort the upload of {self.url}/{path}", partial(self._abort, path))

    def caveats(self) -> Sequence[str]:
        path = f".ckptio-probe-{uuid.uuid4().hex}"
        once = partial(self._put_if_absent, path, b"probe")
        try:
            written = [self._client.retrying(f"create {self.url}/{path}", once) for _ in range(2)]
        finally:
            self.delete([path])
        if not written[1]:
            return []
        return [
            f"This store {'refuses' if self._condition == 'refuses' else 'ignores'} conditional writes: of "
            "two jobs that commit to one URL at the same instant, both may report success."
        ]

    def _listing(self, folder: str) -> Iterator[Item]:
        """Everything in a folder, page by page, with the markers of uploads."""
        prefix = self._prefix + (f"{folder}/" if folder else "")
        ask = partial(self._client.ask, "ListObjectsV2", "ListBucketResult", Prefix=prefix, Delimiter="/")
        place = f"{self.url}/{folder}".rstrip("/")
        token = None
        while True:
            this_page = partial(ask, ContinuationToken=token) if token else ask
            page = self._client.retrying(f"list {place}", this_page)
            encoded = page.findtext("EncodingType") == "url"
            for xpath, is_folder in (("Contents/Key", False), ("CommonPrefixes/Prefix", True)):
                for element in page.iterfind(xpath):
                    key = unquote_plus(element.text or "") if encoded else element.text or ""
                    # Consoles make a folder by storing an empty object under the folder's own name.
                    if name := key.removeprefix(prefix).removesuffix("/"):
                        yield Item(name, is_folder)
            if page.findtext("IsTruncated") != "true":
                return
            previous, token = token, page.findtext("NextContinuationToken")
            if not token or token == previous:
                raise StorageError(f"Cannot list {place}: the store cut the listing short and cannot go on.")

    def _put_once(self, path: str, data: bytes, headers: Mapping[str, str] | None = None) -> None:
        self._client.store("PutObject", headers, data, Key=self._prefix + path)

    def _put_small(self, path: str, data: bytes) -> None:
        self._client.retrying(f"write {self.url}/{path}", partial(self._put_once, path, data))

    def _put_if_absent(self, path: str, data: bytes) -> bool:
        """One try. False if the store turned it down because the path is taken."""
        conditional = self._condition != "refuses"
        try:
            self._put_once(path, data, {"If-None-Match": "*"} if conditional else None)
        except Fault as fault:
            if fault.status == 412:
                return False
            # A store that has honoured the condition is never spared it: `create` no longer looks first.
            refused = fault.unsupported or "if-none-match" in str(fault).lower()
            if conditional and refused and self._condition != "honours":
                self._condition = "refuses"
                fault.transient = True  # The next try goes without the condition.
            raise
        return True

    def _upload(self, path: str, operation: str, body: Upload, **params: Any) -> str:
        """Send a file or a part of one, with retries, and return its ETag."""

        def once() -> str:
            # A digest costs a second run through the data, so it is sent only on demand. Buckets with
            # Object Lock demand it.
            digest = self._needs_md5 or self._client.signer().wants_checksums
            headers = self._client.digest(body) if digest else None
            try:
                return self._client.store(operation, headers, body, Key=self._prefix + path, **params)
            except Fault as fault:
                if not digest and "content-md5" in str(fault).lower():
                    self._needs_md5 = True
                    fault.transient = True
                raise

        return self._client.retrying(f"write {self.url}/{path}", once)

    def _write_parts(self, path: str, size: int, source: UploadSource) -> None:
        """Store a file as a multipart upload, with its marker beside it until the upload has ended."""
        client = self._client
        key = self._prefix + path
        what = f"write {self.url}/{path}"
        step = max(self.part_size, -(-size // _MOST_PARTS))

        def begin() -> tuple[str | None, bool]:
            reply = client.ask("CreateMultipartUpload", "InitiateMultipartUploadResult", Key=key)
            return reply.findtext("UploadId"), client.repeating

        self._put_small(_marker(path), b"")
        try:
            # A lost reply leaves an upload whose id we never got.
            upload, may_have_started_twice = client.retrying(what, begin)
            parts = []
            for number, start in enumerate(range(0, size, step), 1):
                body = Upload(source, start, min(start + step, size))
                etag = self._upload(path, "UploadPart", body, UploadId=upload, PartNumber=number)
                parts.append({"ETag": etag, "PartNumber": number})
            client.retrying(what, partial(self._complete, path, size, upload, parts))
        except BaseException:
            # One try only, as the time may be up. If it fails, the marker stays for `delete_folder`.
            with suppress(Fault), client.operation():
                self._abort(path)
            raise
        if may_have_started_twice:
            client.retrying(what, partial(self._abort, path))
        else:
            self.delete([_marker(path)])

    def _complete(self, path: str, size: int, upload: str | None, parts: builtins.list[Any]) -> None:
        """One try at joining the uploaded parts into the file."""
        params = {"Key": self._prefix + path, "UploadId": upload, "MultipartUpload": {"Parts": parts}}
        try:
            self._client.ask("CompleteMultipartUpload", "CompleteMultipartUploadResult", **params)
        except Fault as fault:
            if fault.code == "NoSuchUpload" and self._client.repeating:
                # An earlier try may have succeeded, and its reply been lost.
                with suppress(NotFoundError), self.open(path, size - 1, size + 1) as end:
                    if len(end.take(2)) == 1:
                        return
            raise

    def _abort(self, path: str) -> None:
        """One try at aborting every unfinished upload of a path, and deleting its marker."""
        key = self._prefix + path
        # MinIO takes only a whole key for the prefix, and S3 Express only a folder.
        prefix = key[: key.rfind("/") + 1] if self._client.express else key
        uploads = self._client.ask("ListMultipartUploads", "ListMultipartUploadsResult", Prefix=prefix)
        for upload in uploads.iterfind("Upload"):
            if upload.findtext("Key") == key:
                self._remove("AbortMultipartUpload", Key=key, UploadId=upload.findtext("UploadId"))
        self._delete_once([_marker(path)])

    def _remove(self, operation: str, **params: Any) -> None:
        """One try at deleting a key or an upload. One that is gone is no error."""
        try:
            self._client.read(self._client.send(operation, **params))
        except Fault as fault:
            if fault.code not in ("NoSuchKey", "NoSuchUpload"):
                raise

    def _delete_once(self, paths: Sequence[str]) -> None:
        """One try at deleting files: all at once if the store can, and then one by one what is left."""
        keys = [self._prefix + path for path in paths]
        if len(keys) > 1:
            request = {"Objects": [{"Key": key} for key in keys], "Quiet": True}
            try:
                reply = self._client.ask("DeleteObjects", "DeleteResult", Delete=request)
                # A bulk deletion succeeds even when its keys fail. Alone, each of those gets a true status.
                failed = {error.findtext("Key") for error in reply.iterfind("Error")}
                keys = [key for key in keys if key in failed] if failed <= set(keys) else keys
            except Fault as fault:
                if fault.transient:
                    raise
        for key in keys:
            self._remove("DeleteObject", Key=key)
            if not self._client.repeating:
                note_progress()


def _marker(path: str) -> str:
    """The path of the empty object that lies beside a file's upload."""
    folder, slash, name = path.rpartition("/")
    return folder + slash + _UPLOADING + name
