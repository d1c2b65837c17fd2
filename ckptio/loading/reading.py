"""The fourth phase of a load: fill this rank's tensors, from the nearest copies or from its replicas."""

from collections.abc import Sequence

from ckptio.device.waits import wait_for_pinned
from ckptio.distributed.world import World
from ckptio.errors import listed
from ckptio.listeners import Listeners
from ckptio.loading import broadcast
from ckptio.log import log
from ckptio.state.load_context import LoadContext
from ckptio.store.read.nearer import STORAGE, TIERS
from ckptio.tensors.fill import Filling, ReadItem
from ckptio.threads import on_progress


def read_tensors(world: World, what: str, context: LoadContext, listeners: Listeners) -> str:
    """All ranks call this. Returns where they read from, as for `CheckpointInfo.source`."""
    checkpoint = context.checkpoint
    items = context.filler.items
    reads = _Reads(world, context, listeners)

    with world.main.exchange(what) as exchange:
        # A queued copy from one of the tensors would take the loaded values, and one to it would overwrite them.
        wait_for_pinned(item.tensor for item in items if item.tensor.is_cpu)

        # Ranks that want the same bytes form a group.
        demand = broadcast.Demand(checkpoint, items) if _may_share_reads(world, context) else None
        signatures = exchange.gather(demand.signature() if demand else "", str)
        groups = exchange.broadcast(broadcast.form_read_groups(signatures), list[broadcast.ReadGroup])
    group = next((group for group in groups if world.rank in group.ranks), None)

    # A rank in a group reads its share. No share is passed on before all have been checked.
    if groups:
        with world.main.exchange(what):
            if group and demand:
                shares = demand.divide(group.ranks, context.same_world)
                own_share = shares[group.ranks.index(world.rank)]
                reads.read(demand.private + [item for tied in own_share for item in tied])
            else:
                reads.read(items)

    with world.main.exchange(what) as exchange:
        if not groups or (group and not broadcast.send_and_receive(world, group, shares)):
            reads.read(items)
        sources_by_rank = exchange.gather(list(reads.sources), list[str])
        sources = exchange.broadcast(sorted(set().union(*sources_by_rank), key=TIERS.index), list[str])

    if context.borrowed and world.rank == 0:
        log.info(
            "These buffers differed by rank; all ranks now have the first's: %s.", listed(context.borrowed)
        )
    return " and ".join(sources) or STORAGE


def _may_share_reads(world: World, context: LoadContext) -> bool:
    """On one node, its own disk and its agent's memory are faster than any socket."""
    if len(world.nodes) > 1:
        return True
    checkpoint = context.checkpoint
    return world.size > 1 and not checkpoint.nearer_copies(0) and checkpoint.run.backend.is_remote()


class _Reads:
    """This rank's own reads."""

    def __init__(self, world: World, context: LoadContext, listeners: Listeners) -> None:
        self.sources: set[str] = set()
        self._context = context
        self._pulse = world.storage_pulse
        self._listeners = listeners

    def read(self, items: Sequence[ReadItem]) -> None:
        checkpoint = self._context.checkpoint
        filling = Filling(checkpoint, items)
        with self._listeners.reading(checkpoint.commit.step, filling.size) as count_bytes:
            reader = self._context.open_reader(count_bytes)
            with on_progress(self._pulse.beat):  # The other ranks wait for a slow read.
                filling.run(reader)
        self.sources.update(reader.sources)
