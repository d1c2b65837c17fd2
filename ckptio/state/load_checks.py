"""Check that an object's own `load_state_dict` has really restored its tensors. torch would not notice."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor

from ckptio._compat.tensors import write_count
from ckptio.errors import StateMismatchError, listed
from ckptio.log import log
from ckptio.state.load_context import LoadContext
from ckptio.tensors.fingerprint import digest_sample
from ckptio.tensors.flatten import targets_in
from ckptio.tensors.stream import TensorStream


def digest(tensor: Tensor) -> object:
    """Equal for tensors of the same dtype, shape and bits."""
    return tensor.dtype, tensor.shape, TensorStream([tensor]).digest()


class _UnsavedTensor(NamedTuple):
    """A live tensor that the checkpoint lacks, as it was before the load."""

    tensor: Tensor
    writes: int | None
    digest: object


def watch_unsaved(
    context: LoadContext, name: str, live: Any, get_state: Callable[[], Any]
) -> Callable[[], None]:
    """Returns a check for after the load: a tensor of `live` that the checkpoint lacks must be gone, or be set."""
    leaves = targets_in(live, name).by_name()
    stored = context.checkpoint.tensors
    unsaved = {
        key: _UnsavedTensor(leaf, write_count(leaf), digest(leaf))
        for key, leaf in leaves.items()
        if key not in stored and isinstance(leaf, Tensor) and leaf.numel() and key not in context.skip
    }

    def check() -> None:
        if not unsaved:
            return
        after = targets_in(get_state(), name).by_name()
        has_old_names = any(key.startswith(f"{name}/") and key not in leaves for key in stored)
        left = [key for key, before in unsaved.items() if _was_left(before, after.get(key), has_old_names)]
        if left:
            raise StateMismatchError(
                f"{context.checkpoint} lacks {listed(map(repr, left))}, which the load_state_dict of {name!r} left "
                f"as it was. Have that method set what is new, or go on without the entry: skip=[{name!r}]."
            )

    return check


def _was_left(before: _UnsavedTensor, now: object, has_old_names: bool) -> bool:
    # It may have been set to the value that it had, from an old name or a constant. But a load of
    # `{**own, **saved}` writes to it as well.
    was_written = write_count(before.tensor) != before.writes
    if was_written and (has_old_names or _is_constant(before.tensor)):
        return False
    return isinstance(now, Tensor) and digest(now) == before.digest


def _is_constant(tensor: Tensor) -> bool:
    return bool((tensor == tensor[(0,) * tensor.ndim]).all())


class _OfferedTensor(NamedTuple):
    """A restored tensor that an object is about to be given, and the live one that it stands for."""

    live: Tensor
    restored: Tensor
    writes: int | None
    """To the live one, before the load."""

    def differs(self) -> bool:
        return digest_sample([self.live]) != digest_sample([self.restored])


@contextmanager
def watching_untaken(
    context: LoadContext, name: str, live: Any, restored: Any, get_state: Callable[[], Any]
) -> Iterator[None]:
    """Around the load of `restored` into an object whose state was `live`: warn of tensors that it did not take.

    An object that takes no tensor at all counts on their being filled in place, as DCP does it. They are then.
    """
    offered = _offered_tensors(name, live, restored)
    live_tensors = [tensor.live for tensor in offered.values()]
    sample_before = digest_sample(live_tensors)  # A write through `.data` is not counted.
    yield
    kept = _still_in_use(name, offered, get_state)
    untaken = [key for key in kept if offered[key].differs()]
    if not untaken:
        return
    took_none = len(kept) == len(offered) and digest_sample(live_tensors) == sample_before
    filled_for_others = {item.tensor.data_ptr() for item in context.filler.items}
    if took_none and not any(offered[key].live.data_ptr() in filled_for_others for key in untaken):
        for tensor in offered.values():
            tensor.live.detach().copy_(tensor.restored)
    else:
        log.warning(
            "The load_state_dict of %r did not take %s from %s. For an exact resume, have it copy them.",
            name,
            listed(map(repr, untaken)),
            context.checkpoint,
        )


def _offered_tensors(name: str, live: Any, restored: Any) -> dict[str, _OfferedTensor]:
    """By name: the restored tensors that fit a live one, and were not filled in place."""
    live_leaves = targets_in(live, name).by_name()
    restored_leaves = targets_in(restored, name).by_name() if live_leaves else {}
    offered = {}
    for key, old in live_leaves.items():
        new = restored_leaves.get(key)
        if not (isinstance(old, Tensor) and isinstance(new, Tensor)):
            continue
        if (old.shape, old.dtype) == (new.shape, new.dtype) and old.data_ptr() != new.data_ptr():
            offered[key] = _OfferedTensor(old, new, write_count(old))
    return offered


def _still_in_use(name: str, offered: dict[str, _OfferedTensor], get_state: Callable[[], Any]) -> list[str]:
    """The live tensors that the load has neither written to nor replaced."""
    unwritten = {
        key: tensor.live for key, tensor in offered.items() if write_count(tensor.live) == tensor.writes
    }
    after = targets_in(get_state(), name).by_name() if unwritten else {}
    return [
        key
        for key, old in unwritten.items()
        if isinstance(now := after.get(key), Tensor) and now.data_ptr() == old.data_ptr()
    ]
