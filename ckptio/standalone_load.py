"""`load`, for a look at a checkpoint from outside its run."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch.distributed as dist

from ckptio.config import Config, load_options
from ckptio.distributed.world import World, global_rank_and_size
from ckptio.errors import ConfigError
from ckptio.listeners import Listeners
from ckptio.loading.restorer import Apply, Restorer
from ckptio.loading.sources import restore_any
from ckptio.loading.suggestions import LoadCaller
from ckptio.loading.transforms import TransformedLoad
from ckptio.saving.arguments import check_step
from ckptio.state.entries import State
from ckptio.state.extent import is_spread
from ckptio.state.load_context import LoadContext
from ckptio.store.run import DEFAULT_TIMEOUT, Run


def load(
    url: str | os.PathLike[str],
    state: Mapping[Any, Any] | None = None,
    *,
    step: int | None = None,
    skip: Iterable[str] = (),
    rename: Mapping[str, str] | None = None,
    grow: Iterable[str] = (),
    cast: bool = False,
    process_group: "dist.ProcessGroup | None" = None,
    storage_options: Mapping[str, Any] | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> Any:
    """Restore the entries of `state` from a checkpoint, or read all of one. The random state is left alone.

    All ranks must call it if `state` has DDP, FSDP or DTensors in it, or if `process_group` is given. Otherwise any
    rank may call it alone.

    Args:
        url: A run's folder, a `torch.save` file, safetensors or a DCP folder.
        state: The entries to restore in place. The checkpoint may have more.
        step: The checkpoint to take. By default it is the newest that is neither damaged nor diverged.
        skip: Glob patterns for what to leave as it is: entries, or names within them, such as "model/head.*". Those
            may be missing on either side. An optimizer's state for a skipped parameter is skipped too.
        rename: New prefixes for the saved names, as in {"model/": "student/backbone."}. `skip` and `grow` see the
            new names. An optimizer's state follows its parameters.
        grow: Glob patterns for tensors that may be larger than was saved. The saved values fill their leading
            corner, and the rest stays as it is.
        cast: Allow floating-point tensors of another dtype than was saved.
        process_group: The ranks that load together.
        storage_options: For the fsspec file system of `url`.
        timeout: Seconds to wait for the storage, or for another rank.

    Returns:
        `state`. Without one, the whole checkpoint as nested dicts of CPU tensors.

    Raises:
        ConfigError: An argument is wrong, a pattern matches nothing, or `url` holds something that is no checkpoint.
        NotFoundError: There is no checkpoint at `url`, or none of `step`.
        StateMismatchError: The checkpoint does not fit `state`. The message suggests what would resolve that.
        CorruptError: It is damaged, and there is nothing to fall back to.
        StorageError: The storage failed.
        CoordinationError: A rank is absent.
    """
    config = Config.of({"url": url, "storage_options": storage_options, "timeout": timeout})
    run = Run(config.url, config.storage_options, config.timeout)
    step = None if step is None else check_step(step)
    try:
        options = load_options.parse(
            {"skip": _listed(skip), "rename": rename, "grow": _listed(grow), "cast": cast}
        )
    except ValueError as error:
        raise ConfigError(f"The argument {error}") from None
    if options.grow and state is None:
        raise ConfigError("`grow` needs a `state` with the larger tensors.")
    what = "load()" if step is None else f"load(step={step})"

    this_rank = global_rank_and_size()
    if this_rank.world_size > 1 and (process_group is not None or _needs_all_ranks(state)):
        world = World.join(process_group, config.timeout, what)
        alone_as = None
    else:
        world = World.alone(config.timeout)
        alone_as = this_rank if this_rank.world_size > 1 else None

    dicts: dict[Any, Any] = {}

    def plan(context: LoadContext) -> Apply:
        if state is None:
            return TransformedLoad(context, None, options).plan_dicts(dicts)
        live = State(state, rank=context.rank, world_size=context.world_size, job=world.job)
        transformed = TransformedLoad(context, live, options)
        return transformed.plan(transformed.left_out, everything=False)

    restorer = Restorer(
        world,
        what,
        plan,
        Listeners.for_rank(run.url, world.rank),
        cast=options.cast,
        caller=LoadCaller.LOAD,
        alone_as=alone_as,
    )
    try:
        restore_any(restorer, run, config.url, config.storage_options, step)
    finally:
        world.main.flush()
    return dicts if state is None else state


def _listed(patterns: Iterable[str]) -> Iterable[str]:
    return list(patterns) if isinstance(patterns, Iterator) else patterns


def _needs_all_ranks(state: Mapping[Any, Any] | None) -> bool:
    return state is not None and is_spread(State(state))
