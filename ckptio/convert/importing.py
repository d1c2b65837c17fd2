"""Make a checkpoint from a foreign source, a few megabytes at a time."""

import time
from bisect import bisect_right
from collections.abc import Collection, Iterator
from itertools import accumulate
from typing import Any

from ckptio.convert.foreign.view import (
    WEIGHTS,
    CheckpointView,
    ForeignCheckpoint,
    as_items,
    is_weights,
    open_reader,
)
from ckptio.distributed.world import World
from ckptio.errors import AlreadyExistsError, ConfigError, listed
from ckptio.format import records
from ckptio.format.dtypes import ITEM_SIZE
from ckptio.format.records import Commit, Pieces
from ckptio.format.regions import Region, whole
from ckptio.listeners import Listeners
from ckptio.progress import progress
from ckptio.saving.job import Job, JobOptions
from ckptio.store.read.reader import CheckpointReader
from ckptio.store.read.whole import WholeTensor, fill
from ckptio.store.run import Run
from ckptio.store.write.sections import WritePlan
from ckptio.store.writers import Share, Writer


def import_foreign(
    source: ForeignCheckpoint,
    run: Run,
    writer: Writer,
    step: int = 0,
    key: str | None = None,
    skip: Collection[str] = (),
) -> Commit:
    """Commit the source's dict as the first checkpoint of `run`: under `key`, if given or if it is bare weights."""
    started = time.time()
    if run.sequences():
        raise AlreadyExistsError(
            f"{run.url} already holds checkpoints, and a resume would go on from the imported one instead. "
            "Import to a new URL."
        )
    values = _select(source, key, skip)
    view = CheckpointView(source, lambda: as_items(values, source))
    tensors, pieces = _lay_out(view)
    size = sum(tensor.size for tensor in tensors)
    write_plan = WritePlan(0, writer(Share(0, size, pieces, view.index.tensors)), view.flat.values)

    options = JobOptions(writer=writer, autoresume=False)
    job = Job(run, World.alone(run.timeout), "ckptio import", options, Listeners())
    with job, progress("Importing", size) as advance:
        stream = _ImportStream(open_reader(view, progress=advance), tensors)
        index = records.encode(view.index)
        save = job.saver.accept(
            step, write_plan, index=index, size=size, metrics={}, started=started, imported=True
        )
        job.committer.before_save(step, is_scheduled=False)
        job.blocking_path.write_and_commit(save, stream)
        job.wait()  # This raises its failure.
    assert save.commit is not None
    return save.commit


def _select(source: ForeignCheckpoint, key: str | None, skip: Collection[str]) -> dict[Any, Any]:
    """The entries of the new checkpoint."""
    unknown = set(skip).difference(map(str, source.values))
    if unknown:
        raise ConfigError(
            f"{source} has no {min(unknown)!r} to skip. It has {listed(map(repr, source.values))}."
        )
    values = {name: value for name, value in source.values.items() if str(name) not in skip}
    if not values:
        raise ConfigError(f"There is nothing to import in {source}.")
    if key is not None:
        return {key: values}
    return {WEIGHTS: values} if is_weights(values) else values


def _lay_out(view: CheckpointView) -> tuple[list[WholeTensor], Pieces]:
    """The tensors to write, tied ones once. Wider elements go first, so that each tensor starts aligned."""
    everything = [WholeTensor(name, view.copies(name)[0]) for name in view.tensors]
    everything.sort(key=lambda tensor: -ITEM_SIZE[tensor.copy.dtype])
    pieces = Pieces(regions=[], tensor=[], region=[], offset=[])
    region_numbers: dict[Region, int] = {}
    offsets: dict[object, int] = {}
    to_write = []
    end = 0
    for tensor in everything:
        if not tensor.size:
            continue
        identity = tensor.identity(view)
        if identity not in offsets:
            offsets[identity] = end
            end += tensor.size
            to_write.append(tensor)
        pieces.tensor.append(view.tensors[tensor.name])
        pieces.region.append(region_numbers.setdefault(whole(tensor.copy.shape), len(region_numbers)))
        pieces.offset.append(offsets[identity])
    pieces.regions = list(region_numbers)
    return to_write, pieces


class _ImportStream:
    """The tensors' bytes end to end, read from the source as the writer asks for them."""

    def __init__(self, reader: CheckpointReader, tensors: list[WholeTensor]) -> None:
        self._reader = reader
        self._tensors = tensors
        self._edges = [0, *accumulate(tensor.size for tensor in tensors)]

    def view(self, start: int, stop: int, room: memoryview) -> memoryview:
        fill(self._reader, self._parts(start, stop, room))
        return room

    def _parts(
        self, start: int, stop: int, room: memoryview
    ) -> Iterator[tuple[WholeTensor, int, memoryview]]:
        """Each tensor in the range, the offset in it at which the range begins, and the room for its bytes."""
        edges = self._edges
        for number in range(bisect_right(edges, start) - 1, bisect_right(edges, stop - 1)):
            first = max(edges[number], start)
            last = min(edges[number + 1], stop)
            yield self._tensors[number], first - edges[number], room[first - start : last - start]
