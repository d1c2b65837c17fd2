"""Real NFS on an x86-64 Debian machine: a kernel server, and kernel clients with caches of their own.

    with nfs_rig() as (one, two):
        one.call(os.mkdir, f"{MOUNTS['4.2']}/run")
        print(two.call(os.listdir, MOUNTS["3"]))

Each machine is a user-mode Linux process that sees the host's files read-only and runs the host's Python.
Their cables are socket pairs, so the rig needs no privileges and can reach no network.
"""

import contextlib
import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from backends.nfs import guest
from backends.nfs.guest import MOUNTS, SERVER
from backends.nfs.packages import unpacked
from harness.tools import Unavailable

__all__ = ["MOUNTS", "Machine", "Unavailable", "nfs_rig", "together"]

_MEMORY_MIB = 1536


class Machine:
    """A guest. A call takes a function that the guest can import, and keeps its state for the next."""

    def __init__(self, name, address, cables, folder):
        self.name, self.address = name, address
        self._log = folder / f"{name}.log"
        self._line, theirs = socket.socketpair()
        self._answer_due = True
        self._answers = self._line.makefile("rb")
        command = [
            unpacked() / "usr/bin/linux.uml",
            *f"mem={_MEMORY_MIB}M root=/dev/root rootfstype=hostfs rootflags=/ ro quiet".split(),
            *f"con=null con0=null,fd:1 ssl=null ssl0=fd:{theirs.fileno()} umid={name}".split(),
            f"uml_dir={folder}",
            *(
                f"vec{number}:transport=fd,fd={cable.fileno()},mtu=32000,gro=1"
                for number, cable in enumerate(cables)
            ),
            f'init="{sys.executable}"',
            "--",
            f'"{guest.__file__}"',
        ]
        # A guest's memory is a file in TMPDIR, and a container's /dev/shm is often too small for it.
        roomy = shutil.disk_usage("/dev/shm").free > 3 * _MEMORY_MIB << 20
        with theirs, self._log.open("wb") as log:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[end.fileno() for end in (theirs, *cables)],
                env={**os.environ, "TMPDIR": "/dev/shm" if roomy else str(folder)},
                start_new_session=True,  # On its way out, the kernel signals its whole process group.
            )

    def begin(self, function, *args):
        """Start a call, without waiting for it."""
        if self._answer_due:  # A caller that failed left an answer, which must not pass for this call's.
            with contextlib.suppress(Exception):
                self.finish()
        self._answer_due = True
        self._line.sendall(pickle.dumps(pickle.dumps((function, args))))

    def finish(self, timeout=200):
        """Wait for the call, and return or raise what it did."""
        self._line.settimeout(timeout)
        try:
            outcome = pickle.load(self._answers)
        except (OSError, EOFError) as error:
            raise ConnectionError(f"{self.name} does not answer. Its console:\n{self.console()}") from error
        self._answer_due = False
        if isinstance(outcome, Exception):
            outcome.add_note(f"The console:\n{self.console()}")
            raise outcome
        return outcome

    def call(self, function, *args):
        self.begin(function, *args)
        return self.finish()

    def console(self):
        """The end of what the guest has printed."""
        return self._log.read_text(errors="replace")[-6000:]

    def close(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._answers.close()
        self._line.close()


def together(machines, function, *args):
    """Make the same call on several machines at once."""
    for machine in machines:
        machine.begin(function, *args)
    return [machine.finish() for machine in machines]


@contextlib.contextmanager
def nfs_rig(clients=2):
    """Boot a server and the clients, which get its one export at both `MOUNTS`. Gives the clients."""
    tools = unpacked()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ckptio-nfs-")))
        cables = [socket.socketpair(type=socket.SOCK_SEQPACKET) for _ in range(clients)]
        for end in (end for cable in cables for end in cable):
            stack.enter_context(end).setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 8 << 20)

        def boot(*args):
            return stack.enter_context(contextlib.closing(Machine(*args)))

        server = boot("server", SERVER, [near for near, _ in cables], folder)
        machines = [boot(f"client{n}", f"10.0.0.{n + 2}", [far], folder) for n, (_, far) in enumerate(cables)]
        try:
            for machine in (server, *machines):
                machine.finish(timeout=120)
        except ConnectionError as error:
            raise Unavailable(f"user-mode Linux, which needs ptrace, does not boot here: {error}") from error

        server.call(guest.prepare, server.name, tools, [(SERVER, machine.address) for machine in machines])
        server.begin(guest.serve_nfs)
        for machine in machines:
            machine.call(guest.prepare, machine.name, tools, [(machine.address, SERVER)])
        server.finish()
        together(machines, guest.mount_nfs)
        yield machines
