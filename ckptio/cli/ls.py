"""`ckptio ls`."""

from ckptio.cli.arguments import Json, Target, open_run
from ckptio.cli.output import local_time, print_json, print_table, utc_time
from ckptio.log import format_size, log
from ckptio.store.catalog import nothing_at, survey


def ls(target: Target, as_json: Json = False) -> None:
    """List the checkpoints of a run in commit order, oldest first.

    Examples:
      ckptio ls run.yaml
      ckptio ls s3://bucket/run --json
    """
    run = open_run(target)
    commits, damaged = survey(run)
    for error in damaged.values():
        log.warning("%s", error)
    if not commits and not run.items():
        raise nothing_at(run)
    if as_json:
        print_json(
            [
                {"step": c.step, "sequence": c.sequence, "time": utc_time(c.time), "size": c.size}
                for c in commits
            ]
        )
    else:
        rows = [[str(c.step), local_time(c.time), format_size(c.size), str(c.world_size)] for c in commits]
        print_table(["Step", "Time", "Size", "Ranks"], rows, "><>>")
