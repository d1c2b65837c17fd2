"""The faults. Each takes a `Cluster` and a random generator, and counts itself if it finds something to hit."""

import time
from contextlib import contextmanager, suppress

from harness import nodes
from harness.files import files, flip_bit
from harness.soak.inspection import commits_in
from harness.soak.promises import DISK, MEMORY
from harness.soak.storage import Outage
from harness.soak.training import stamp

_HEADER_AND_RECORD = (256, 4096)
"""About where these end in a local file."""


def wait_a_moment(rng):
    """From 2 to 500 ms, so that short phases are hit as well as long ones."""
    time.sleep(0.002 * 250 ** rng.random())


# Faults that a job trains through


def kill_an_agent(cluster, rng):
    if cluster.script.blocks:
        return
    host = rng.choice(cluster.hosts)
    cluster.note_fault("an agent killed in training", host=host)
    position = cluster.kill_agents(host)
    if maybe_await_recovery(cluster, rng, position):
        cluster.await_truth(f"a new agent on {host}", lambda: cluster.agents(host))


def interrupt_the_storage(cluster, rng):
    position = begin_outage(cluster, rng, "in training")
    if rng.random() < 0.7:
        trouble = cluster.await_entry("a save that fails or is put off", position, "failed", "put off")
        sign_of_life = "acknowledged" if _acknowledges(cluster.script) else "trained"
        cluster.await_entry("training in the outage", position, sign_of_life, after_step=trouble.step + 2)
    wait_a_moment(rng)
    maybe_await_recovery(cluster, rng, end_outage(cluster))


def pause_a_rank(cluster, rng):
    if not cluster.script.is_impatient or not (ranks := cluster.ranks()):
        return
    rank = rng.choice(ranks)
    cluster.note_fault("a rank paused past the timeout", pid=rank.pid)
    nodes.pause([rank])
    time.sleep(cluster.script.options["timeout"] + rng.uniform(0, 1))
    nodes.unpause([rank])
    maybe_await_recovery(cluster, rng, cluster.journal.add("unpaused"))


def flip_in_any_replica(cluster, rng):
    """It may hit one that is on its way, and so also what is written from it."""
    host = rng.choice(cluster.hosts)
    paths = [path for agent in cluster.agents(host) for path in nodes.buffers(agent, nodes.REPLICA)]
    if _flip(cluster, rng, "a bit flipped in a replica, in training", paths):
        maybe_await_recovery(cluster, rng, cluster.note_lost_copies(host=host, is_replica=True))


def flip_in_any_local_file(cluster, rng):
    host = rng.choice(cluster.hosts)
    if _flip(cluster, rng, "a bit flipped in a local file, in training", files(cluster.disk(host))):
        maybe_await_recovery(cluster, rng, cluster.note_lost_copies(host=host, tier=DISK))


IN_TRAINING = [
    kill_an_agent,
    interrupt_the_storage,
    pause_a_rank,
    flip_in_any_replica,
    flip_in_any_local_file,
]


def maybe_await_recovery(cluster, rng, position):
    """At times go straight on to the next fault. Or else wait until saves that begin after `position` succeed."""
    if rng.random() < 0.4:
        return False
    await_recovery(cluster, position)
    return True


def await_recovery(cluster, position):
    step = cluster.await_entry("training to go on", position, "trained").step
    if _acknowledges(cluster.script):
        cluster.await_entry("a new snapshot", position, "acknowledged", after_step=step)
    if not cluster.storage.outage:
        cluster.await_entry("a new commit", position, "committed", after_step=step)


def _acknowledges(script):
    """Whether there are snapshots whatever happens. An impatient job may have given up on its agent's start."""
    return script.takes_snapshots and not script.is_impatient


# Outages


def begin_outage(cluster, rng, when):
    outage = rng.choice(list(Outage))
    position = cluster.note_fault(f"an outage {when}: the storage {outage.value}")
    cluster.storage.outage = outage
    return position


def end_outage(cluster):
    cluster.storage.outage = None
    return cluster.journal.add("outage over")


# Faults that end a job. Each says whether it has struck.


def kill_the_ranks(cluster, rng):
    cluster.note_fault("the ranks killed")
    with _ranks_killed_at_once(cluster, rng):
        return True


def kill_everything(cluster, rng):
    if not _may_lose(cluster, rng, tier=MEMORY):
        return False
    cluster.note_fault("every process killed")
    with _ranks_killed_at_once(cluster, rng):
        for host in cluster.hosts:
            cluster.kill_agents(host)
    return True


def lose_a_node_and_all_ranks(cluster, rng):
    host = rng.choice(cluster.hosts)
    if not _may_lose(cluster, rng, host=host):
        return False
    cluster.note_fault("a node lost, and the other ranks killed at once", host=host)
    with _ranks_killed_at_once(cluster, rng):
        cluster.lose_node(host)
    return True


def lose_a_node(cluster, rng):
    host = rng.choice(cluster.hosts)
    if not _may_lose(cluster, rng, host=host):
        return False
    cluster.note_fault("a node lost", host=host)
    cluster.lose_node(host)
    _end_the_survivors(cluster, rng)
    return True


def kill_one_rank(cluster, rng):
    cluster.note_fault("one rank killed")
    nodes.kill([rng.choice(cluster.ranks())])
    _end_the_survivors(cluster, rng)
    return True


def kill_the_agents_first(cluster, rng):
    if not _may_lose(cluster, rng, tier=MEMORY):
        return False
    cluster.note_fault("the agents killed, then the ranks")
    for host in cluster.hosts:
        cluster.kill_agents(host)
    wait_a_moment(rng)
    return True


_CRASH_WEIGHTS = {
    kill_the_ranks: 3,
    kill_everything: 3,
    lose_a_node_and_all_ranks: 3,
    lose_a_node: 3,
    kill_one_rank: 2,
    kill_the_agents_first: 1,
}


def crash(cluster, rng):
    """End the job by one of the faults above."""
    has_struck = False
    while not has_struck:
        (fault,) = rng.choices(list(_CRASH_WEIGHTS), _CRASH_WEIGHTS.values())
        has_struck = fault(cluster, rng)
    cluster.reap()


def _may_lose(cluster, rng, **where):
    """Mostly spare the last copy of a part, since a restart shows more if the snapshot is still promised."""
    cluster.promises.catch_up()
    snapshot = cluster.promises.acknowledged
    return not snapshot or snapshot.without(**where).is_whole or rng.random() < 0.15


@contextmanager
def _ranks_killed_at_once(cluster, rng):
    """Kill the ranks, run the block, and perhaps damage the acknowledged snapshot. Only then may a rescue begin."""
    nodes.pause(cluster.ranks())
    agents = [agent for host in cluster.hosts for agent in cluster.agents(host)]
    nodes.pause(agents)
    cluster.reap()
    yield
    if rng.random() < 0.7:
        _damage_the_nearest_copies(cluster, rng)
    nodes.unpause(agents)


def _end_the_survivors(cluster, rng):
    """A launcher kills them soon. Or it is slow, and those whose training has raised must end by themselves."""

    def ranks_that_are(event):
        return {entry.rank for entry in cluster.journal.since(cluster.launched, event)}

    wait_a_moment(rng)
    if rng.random() < 0.3:
        leaving = ranks_that_are("leaving")
        cluster.await_truth(f"ranks {leaving} to end", lambda: leaving <= ranks_that_are("raised"))


# Faults between two jobs


def kill_an_agent_in_its_rescue(cluster, rng):
    wait_a_moment(rng)
    host = rng.choice(cluster.hosts)
    if cluster.agents(host) and _may_lose(cluster, rng, host=host, tier=MEMORY):
        cluster.note_fault("an agent killed in its rescue", host=host)
        cluster.kill_agents(host)


def lose_a_node_in_the_rescue(cluster, rng):
    wait_a_moment(rng)
    host = rng.choice(cluster.hosts)
    if _may_lose(cluster, rng, host=host):
        cluster.note_fault("a node lost in the rescue", host=host)
        cluster.lose_node(host)


def shuffle_the_hosts(cluster, rng):
    order = rng.sample(cluster.hosts, len(cluster.hosts))
    if order != cluster.hosts:
        cluster.note_fault("a restart with the nodes in another order", order=order)
        cluster.sizes = {host: cluster.sizes[host] for host in order}


def replace_a_host(cluster, rng):
    """The old host lives on, and may come back later with what it holds."""
    old = rng.choice(cluster.hosts)
    if not _may_lose(cluster, rng, host=old):
        return
    new = cluster.spare_hosts.pop()
    cluster.note_fault("a restart with one node replaced", old=old, new=new)
    cluster.sizes = {new if host == old else host: size for host, size in cluster.sizes.items()}
    cluster.spare_hosts.append(old)
    cluster.note_lost_copies(host=old)


def regroup_the_ranks(cluster, rng):
    """Three ranks go from three nodes to two, or back."""
    hosts = cluster.hosts
    if sum(cluster.sizes.values()) != 3:
        return
    if len(hosts) == 2:
        cluster.note_fault("a restart on more nodes")
        cluster.sizes = dict.fromkeys([*hosts, cluster.spare_hosts.pop(0)], 1)
    elif _may_lose(cluster, rng, host=hosts[-1]):
        cluster.note_fault("a restart on fewer nodes")
        cluster.sizes = {hosts[0]: 2, hosts[1]: 1}
        cluster.spare_hosts.append(hosts[-1])
        cluster.note_lost_copies(host=hosts[-1])


BETWEEN_JOBS = [
    kill_an_agent_in_its_rescue,
    lose_a_node_in_the_rescue,
    shuffle_the_hosts,
    replace_a_host,
    regroup_the_ranks,
]


def await_rescue(cluster):
    """With no restart, the agents must commit the acknowledged snapshot, if they hold all of its parts."""
    cluster.promises.catch_up()
    snapshot = cluster.promises.acknowledged
    if cluster.promises.snapshot_is_promised and snapshot.without(tier=DISK).is_whole:
        cluster.journal.add("awaiting the rescue", step=snapshot.step)
        cluster.promises.tally["rescues awaited, with no restart"] += 1
        cluster.await_truth(
            f"the rescue of {snapshot}",
            lambda: any(commit.step >= snapshot.step for commit in commits_in(cluster.storage.path)),
        )


# Flipped bits


def _damage_the_nearest_copies(cluster, rng):
    """Flip a bit in the copies of one part that a restart would read first. Mostly one copy stays intact.

    Only an acknowledged snapshot is sure to be sealed. A flip before that is like one in the live tensor.
    """
    cluster.promises.catch_up()
    snapshot = cluster.promises.acknowledged
    if not (snapshot and snapshot.is_secured):
        return
    rank = rng.randrange(snapshot.world_size)
    copies = [copy for copy in snapshot.copies if copy.rank == rank]
    most = len(copies) if rng.random() < 0.1 else len(copies) - 1
    for copy in copies[: rng.randint(1, most) if most > 0 else 0]:
        if copy.tier == DISK:
            place, paths = "a local file", files(cluster.disk(copy.host))
        else:
            place, kind = (
                ("a replica", nodes.REPLICA) if copy.is_replica else ("a staging buffer", nodes.STAGING)
            )
            paths = [path for agent in cluster.agents(copy.host) for path in nodes.buffers(agent, kind)]
        wanted = stamp(snapshot.job, rank, snapshot.step)
        paths = [path for path in paths if wanted in path.read_bytes()]
        spans = _HEADER_AND_RECORD if copy.tier == DISK else ()
        if _flip(cluster, rng, f"a bit flipped in {place}", paths, spans):
            cluster.note_lost_copies(rank=rank, host=copy.host, tier=copy.tier)


def _flip(cluster, rng, kind, paths, spans=()):
    """Flip a bit in one of these files, and say whether there was one. `spans` are first bytes to aim at too."""
    cluster.promises.catch_up()
    if not max(cluster.promises.committed):
        return (
            False  # With damaged snapshots and no commit, every restart would rightly refuse to start anew.
        )
    with suppress(FileNotFoundError, ProcessLookupError, IndexError, ValueError):
        path = rng.choice(sorted(paths))
        size = path.stat().st_size
        offset = rng.randrange(min(size, rng.choice([*spans, size, size])))
        flip_bit(path, offset, rng.randrange(8))
        cluster.note_fault(kind, path=str(path), offset=offset, size=size)
        return True
    return False
