"""Made-up parts, and the folders of jobs that hold them."""

import random

from ckptio.backends.buffers import aligned
from ckptio.format.names import Attempt
from ckptio.format.records import digest
from ckptio.store.commit import Lineage
from ckptio.store.read.nearer import LOCAL_DISK
from ckptio.tiers.disk import NodeFolder, find_parts
from ckptio.tiers.parts import PartSummary

URL = "s3://bucket/run"
OLD, NEW = "a" * 12, "b" * 12
MB = 1 << 20


def part(number=1, rank=0, size=10_000):
    """The arguments of `NodeFolder.write`."""
    record = f"the record of {number} and {rank}".encode()
    data = aligned(size + 5000)  # A buffer is larger than its stream.
    data[:size] = random.Random(f"{number} {rank}").randbytes(size)
    summary = PartSummary(
        attempt=Attempt(10 * number, OLD, number),
        rank=rank,
        node=0,
        world_size=8,
        size=size,
        durable=False,
        lineage=Lineage(3, (2,)),
        record_digest=digest(record),
    )
    return summary, record, data


def read(copy, start=0, stop=None):
    stop = copy.summary.size if stop is None else stop
    with copy.open(start, stop) as stream:
        return bytes(stream.take(stop - start))


def found(local, url=URL):
    """The number and the rank of each part that a restart finds, after checking all of its content."""
    copies = find_parts(local, url, 60)
    for copy in copies:
        summary, record, data = part(copy.summary.attempt.number, copy.summary.rank, copy.summary.size)
        assert (copy.tier, copy.summary, copy.encoded_record()) == (LOCAL_DISK, summary, record)
        assert read(copy) == data[: summary.size]
    return sorted((copy.summary.attempt.number, copy.summary.rank) for copy in copies)


def open_folder(local, job=OLD, node=0, url=URL, timeout=60):
    return NodeFolder(local, url, job, node, timeout)


def dead_job(local, *parts, **where):
    folder = open_folder(local, **where)
    for arguments in parts or [part()]:
        folder.write(*arguments)
    folder.unlock()
    return folder.path
