"""Durable saves and loads on a real NFS mount, beside the peers: python -m benchmarks.nfs --help

The server and the client are the user-mode kernels of backends/nfs. They speak the real protocol through the
real caches, but each has one core and pays dearly for a system call or a fresh page, so only ratios count.
To time a mount of your own, use `python -m benchmarks.storage --folder`.
"""

import argparse
import contextlib
import io

from backends.nfs.rig import MOUNTS, Unavailable, nfs_rig

CONTENDERS = "ckptio,raw,safetensors,torch.save,DCP"


def _medium():
    """Three transformer blocks of width 512, with two moments each. A user-mode kernel soon runs out of mappings."""
    from benchmarks.workloads import Workload, noise

    width = 512
    matrices = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    shapes = matrices + [shape[:1] for shape in matrices] + [(width,)] * 4
    return Workload({f"w{number}": noise(*shape) for number, shape in enumerate(shapes * 3 * 3)})


def on_client(name, wanted, rounds, mount):
    """Runs on the client, and gives what it printed. Only there is torch needed."""
    from benchmarks import storage

    storage.WORKLOADS.setdefault("medium", _medium)
    contenders = {label: make for label, make in storage.ON_DISK.items() if label.startswith(wanted)}
    # The client's console passes for a terminal, on which ckptio would draw progress bars.
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.redirect_stderr(printed):
        storage.on_disk(name, contenders, rounds, mount)
    return printed.getvalue()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=["medium"], help="medium (113 MB) or tiny (1 MB)")
    parser.add_argument("--version", choices=MOUNTS, default="4.2", help="of the NFS protocol")
    parser.add_argument("--only", default=CONTENDERS, help="contenders, by the start of their names")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    wanted, mount = tuple(options.only.split(",")), MOUNTS[options.version]
    try:
        with nfs_rig(clients=1) as (client,):
            for name in options.workloads:
                client.begin(on_client, name, wanted, options.rounds, mount)
                table = client.finish(timeout=300 * (1 + options.rounds))
                print(table.replace("on disk", f"on NFS {options.version}", 1), end="", flush=True)
    except Unavailable as reason:
        parser.exit(1, f"No NFS rig: {reason}\n")


if __name__ == "__main__":
    from benchmarks import nfs  # The client finds a function by its module's name, and `__main__` is its own.

    nfs.main()
