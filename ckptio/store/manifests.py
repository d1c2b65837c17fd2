"""Publish a node's manifest."""

from collections.abc import Sequence

from msgspec import Raw

from ckptio.errors import AlreadyExistsError
from ckptio.format import names, records
from ckptio.store.run import Run


def publish_manifest(run: Run, attempt: str, node: int, sections: Sequence[bytes]) -> str:
    """Announce that a node's files are durable. Takes the sections by rank, and returns the digest."""
    data = records.encode({"sections": [Raw(section) for section in sections]})
    digest = records.digest(data)
    path = names.manifest_path(attempt, node, digest)
    if not run.create(path, data):
        raise AlreadyExistsError(f"{run.where(path)} already exists, with other content.")
    return digest
