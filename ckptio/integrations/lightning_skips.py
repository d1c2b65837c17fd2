"""Make Lightning end an epoch that `skip` has shortened as it ends any other.

Lightning knows an epoch's last batch by counting up to the loaders' length. At that batch it ends the accumulation,
steps the epoch's schedulers and validates. Skipped batches are not counted, so it has to be told.
"""

import math
from typing import Any

from ckptio.integrations.lightning_state import FEATURE, consumed_flags
from ckptio.integrations.private import private
from ckptio.resume.trainer_loaders import TrainerLoader


def mark_last_batch(trainer: Any, loaders: list[TrainerLoader]) -> bool:
    """Tell Lightning if a skip has made this batch the last. Returns whether that was news to it."""
    loop = trainer.fit_loop.epoch_loop
    if loop._num_ready_batches_reached() or not _have_skips_ended_the_epoch(trainer, loaders):
        return False
    loop.batch_progress.is_last_batch = True
    return True


def mark_last_batch_late(trainer: Any, loaders: list[TrainerLoader]) -> None:
    """The same after the batch's update, which is when Lightning would have stepped the epoch's schedulers."""
    if mark_last_batch(trainer, loaders):
        trainer.fit_loop.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)


def has_skipped_validation(trainer: Any, loaders: list[TrainerLoader]) -> bool:
    """Whether the epoch ends here, and a whole one would have had a validation still to come."""
    loop = trainer.fit_loop.epoch_loop
    if not (_have_skips_ended_the_epoch(trainer, loaders) and loop._should_check_val_epoch()):
        return False
    interval = trainer.val_check_batch
    if interval is None or trainer.check_val_every_n_epoch is None:
        return False  # Validation goes by time, or counts batches across epochs.
    return bool(trainer.num_training_batches // interval > loop.batch_progress.current.ready // interval)


def _have_skips_ended_the_epoch(trainer: Any, loaders: list[TrainerLoader]) -> bool:
    """Whether skips have left the combined loaders without another batch."""
    if not any(loader.is_ended_by_skip for loader in loaders):
        return False
    if math.isinf(trainer.num_training_batches):  # Lightning then reads ahead, and finds the end itself.
        return False
    if private(trainer.fit_loop._combined_loader, "_mode", FEATURE) == "min_size":
        return True
    consumed = consumed_flags(trainer.fit_loop) or [False] * len(loaders)
    return all(
        was_consumed or loader.is_used_up for was_consumed, loader in zip(consumed, loaders, strict=True)
    )
