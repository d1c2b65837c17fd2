"""Tell a run that has lost `commits/` from one whose job crashed before its first commit."""

from collections import Counter

from ckptio.errors import CorruptError, listed
from ckptio.format import names
from ckptio.store import attempts
from ckptio.store.run import Run
from ckptio.store.stock import Listing


def refuse_lost_commits(run: Run, listing: Listing) -> None:
    """Raise if the run has checkpoints' folders but no commit. They would pass for leftovers, and be deleted."""
    if listing.sequences:
        return
    whole = {
        folder: attempt
        for folder, attempt in listing.attempts.items()
        if folder not in listing.held and _is_whole(run, folder)
    }
    # A crash between the index and the commit leaves one whole folder, and the job's mark.
    per_job = Counter(attempt.job for attempt in whole.values())
    lost = [f for f, attempt in whole.items() if attempt.job not in listing.jobs or per_job[attempt.job] > 1]
    # A running job may have made its first commit since the listing.
    if lost and not run.sequences():
        raise CorruptError(
            f"{run.url} has no commit for {listed(sorted(lost), 3)}. If the run was copied, copy its "
            f"`{names.COMMITS}` folder too, or use `ckptio cp`. To start a new run here, delete the step folders."
        )


def _is_whole(run: Run, folder: str) -> bool:
    """The manifests and the index are the last files before the commit."""
    files = {item.name for item in run.items(folder)}
    described = names.INDEX in files and any(map(names.parse_manifest, files))
    return described and not attempts.is_closed(run, folder)
