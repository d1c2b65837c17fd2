"""`ckptio doctor`."""

import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from typing import Annotated, Any

import typer

from ckptio.agent import admin, protocol, segments
from ckptio.backends.redact import redact_url
from ckptio.cli.arguments import Json, config_of, is_yaml, run_of
from ckptio.cli.output import Styled, Text, counted, print_json, print_table, say, working
from ckptio.config import Config
from ckptio.errors import ConfigError, StorageError, listed
from ckptio.log import format_size
from ckptio.progress import progress
from ckptio.store.probe import Probe, ProbeResult
from ckptio.tiers.disk import FolderContents, list_folders

_STYLES = {"ok": "green", "warning": "yellow", "failed": "bold red", "freed": "green", "dead": "yellow"}
_RESCUE_WAIT = 60.0
_EXIT_WAIT = 5.0


def doctor(
    target: Annotated[
        str | None,
        typer.Argument(metavar="RUN", help="The run's path or URL, or its YAML file.", show_default=False),
    ] = None,
    size: Annotated[
        int, typer.Option(min=0, metavar="MB", help="How much to write, to measure the speed.")
    ] = 128,
    local_dir: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="Show the run's snapshots in this folder, not in the YAML file's."),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", "-n", help="Show what is dead, and free nothing.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Test a storage, and free the memory that dead jobs hold on this host.

    Given a run, it tests permissions, atomic create and speed in a temporary folder there, and looks at that
    run's agents. Without one it looks at all your agents. A dead job's agent first commits what it can.
    Shared memory that mosaicml-streaming left behind is freed too. Running jobs are never touched.
    What the run has under local_dir is shown, and never deleted.

    Examples:
      ckptio doctor run.yaml
      ckptio doctor s3://bucket/new-run --size 1000
      ckptio doctor s3://bucket/run --local-dir /scratch/ckptio
      ckptio doctor --dry-run
    """
    overrides = {} if local_dir is None else {"local_dir": local_dir}
    if overrides and target is None:
        raise ConfigError("--local-dir needs the RUN whose snapshots it should show.")
    config = None if target is None else config_of(target, overrides)
    run = None if config is None else run_of(config)
    options = _shown_options(config) if config and target and is_yaml(target) else None
    findings: list[ProbeResult] = []
    if run:
        with progress("Testing the storage", 2 * size * 10**6) as advance:
            findings = Probe(run, size * 10**6, advance).run()
    with working("Asking the agents"):
        agents = [_check_agent(address, dry_run) for address in protocol.addresses(run.url if run else None)]
    memory = _check_streaming_memory(dry_run)
    local = None
    if run and config and config.local_dir:
        local = _check_local_dir(config.local_dir, run.url, run.timeout)
    report = _DoctorReport(run.url if run else None, options, findings, agents, local, memory)
    if as_json:
        print_json(report.json())
    else:
        report.print()
    if report.failed:
        raise StorageError(
            f"{report.url} failed {counted(len(report.failed), 'check')}: {listed(report.failed)}."
        )


@dataclass
class _DoctorReport:
    """All that the command has found.

    `url` is `None` without a run, `options` without a YAML file, and `local_dir` without that option.
    """

    url: str | None
    options: dict[str, Any] | None
    findings: list[ProbeResult]
    agents: list[dict[str, Any]]
    local_dir: dict[str, Any] | None
    streaming: list[dict[str, Any]]

    @property
    def failed(self) -> list[str]:
        checks = [finding.check for finding in self.findings if finding.status == "failed"]
        if self.local_dir and self.local_dir["problem"]:
            checks.append("local_dir")
        return checks

    def json(self) -> dict[str, Any]:
        return {
            "url": self.url,
            "ok": not self.failed,
            "options": self.options,
            "storage": [asdict(finding) for finding in self.findings],
            "agents": self.agents,
            "local_dir": self.local_dir,
            "streaming": self.streaming,
        }

    def print(self) -> None:
        sections: dict[str, Sequence[Sequence[Text]]] = {}
        if self.options:
            sections["Options"] = [
                [name, str(value)] for name, value in self.options.items() if value not in (None, [])
            ]
        if self.url:
            sections[f"Storage {self.url}"] = [
                [_status(finding.status), finding.check, finding.detail] for finding in self.findings
            ]
        sections["Agents on this host"] = [
            [_status(agent["status"]), *_agent_cells(agent)] for agent in self.agents
        ]
        if self.local_dir:
            sections[f"Snapshots in {self.local_dir['path']}"] = _local_dir_rows(self.local_dir)
        sections["Shared memory of mosaicml-streaming"] = [
            [_status(memory["status"]), f"{memory['prefix']}_*", format_size(memory["size"])]
            for memory in self.streaming
        ]
        for index, (title, rows) in enumerate(sections.items()):
            if index:
                say()
            say(Styled(title, "bold"))
            print_table(header=None, rows=rows or [["none"]], indent=2)


def _shown_options(config: Config) -> dict[str, Any]:
    """A file's options as they resolve. Locations and storage options may hold credentials, and are cut down."""
    options = {field.name: getattr(config, field.name) for field in fields(config)}
    del options["listeners"]  # A file has none.
    return options | {
        "url": run_of(config).url,
        "load_path": config.load_path and redact_url(config.load_path),
        "load_options": config.load_options.shown(),
        "keep_best": config.keep_best and config.keep_best._asdict(),
        "storage_options": sorted(
            name for name, value in config.storage_options.items() if value is not None
        ),
    }


def _check_agent(address: str, dry_run: bool) -> dict[str, Any]:
    """Describe an agent, after freeing it if its job is dead."""
    shown_address = address[1:]  # An abstract socket's address starts with a zero byte.
    status = admin.inquire(address)
    if status is None:
        return {"status": "silent", "address": shown_address}
    state = "dead" if status.orphaned else "running"
    if status.orphaned and not dry_run:
        # It may hold the only copy of a step, so it is sent away only once its rescue has ended.
        if settled := admin.inquire(address, _RESCUE_WAIT, settle=True):
            status = settled
        if settled and not settled.problem:  # After a failure it tries again, for its grace period.
            admin.dismiss(address)
        state = "freed" if _exits_soon(address) else "rescuing"
    described = {key: getattr(status, key) for key in ("pid", "url", "job", "memory", "steps", "problem")}
    return {"status": state, "address": shown_address, **described}


def _exits_soon(address: str) -> bool:
    deadline = time.monotonic() + _EXIT_WAIT
    while address in protocol.addresses():
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.02)
    return True


def _agent_cells(agent: dict[str, Any]) -> list[str]:
    if agent["status"] == "silent":
        return [f"no answer from {agent['address']}"]
    held = f"holds step {listed(agent['steps'])}" if agent["steps"] and agent["status"] != "freed" else ""
    return [f"pid {agent['pid']}", format_size(agent["memory"]), agent["url"], agent["problem"] or held]


def _check_local_dir(local_dir: str, url: str, timeout: float) -> dict[str, Any]:
    """Describe what the run's jobs have under `local_dir`."""
    try:
        folders = list_folders(local_dir, url, timeout, living=True)
    except StorageError as error:
        return {"path": local_dir, "problem": str(error), "folders": []}
    return {"path": local_dir, "problem": None, "folders": [_describe_folder(folder) for folder in folders]}


def _describe_folder(folder: FolderContents) -> dict[str, Any]:
    ranks_by_step: dict[int, set[int]] = {}
    for part in folder.parts:
        ranks_by_step.setdefault(part.summary.attempt.step, set()).add(part.summary.rank)
    return {
        "status": "running" if folder.is_alive else "dead",
        "path": str(folder.path),
        "job": folder.job,
        "node": folder.node,
        "size": folder.size,
        "steps": [{"step": step, "ranks": sorted(ranks)} for step, ranks in sorted(ranks_by_step.items())],
    }


def _local_dir_rows(local_dir: dict[str, Any]) -> list[list[Text]]:
    if local_dir["problem"]:
        return [[_status("failed"), local_dir["problem"]]]
    return [
        [
            _status(folder["status"]),
            f"job {folder['job']}",
            f"node {folder['node']}",
            format_size(folder["size"]),
            "; ".join(f"step {held['step']} of rank {listed(held['ranks'])}" for held in folder["steps"]),
        ]
        for folder in local_dir["folders"]
    ]


def _check_streaming_memory(dry_run: bool) -> list[dict[str, Any]]:
    """Describe the shared memory of mosaicml-streaming, after freeing that of dead jobs."""
    if not segments.ROOT.is_dir():
        return []
    reaped = [] if dry_run else segments.reap()
    # What could not be removed, another user's for one, is still there in the scan.
    remaining = segments.scan()
    remaining_prefixes = {group.prefix for group in remaining}
    statuses = [(group, "freed") for group in reaped if group.prefix not in remaining_prefixes]
    statuses += [(group, "dead" if group.stale else "in use") for group in remaining]
    return [
        {"status": status, "prefix": group.prefix, "size": group.size, "files": list(map(str, group.paths))}
        for group, status in statuses
    ]


def _status(status: str) -> Styled:
    return Styled(status, _STYLES.get(status, ""))
