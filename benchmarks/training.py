"""What a background save costs training, and how fast a restart is: python -m benchmarks.training

The state is GPT-2 with a real AdamW. Its forward and backward pass is a stand-in of about half a second:
matrix products when training is bound by the CPU, and a sleep when it is bound by a device.
"""

import argparse
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, nullcontext, suppress
from functools import partial

import torch
import torch.distributed.checkpoint as dcp

import ckptio
from benchmarks.contenders import (
    Ckptio,
    Contender,
    Safetensors,
    TorchSave,
    dcp_stager,
    dcp_writer,
    meta_manager,
)
from benchmarks.measure import Results, evict, make_durable, scratch, step_optimizer, timed
from benchmarks.raw import Raw
from benchmarks.workloads import WORKLOADS
from ckptio.agent import admin, protocol

BLOCKED = "blocked, with any wait in the optimizer step"
DCP = "DCP, reused stager"


class NoSave(Contender):
    """What a background save must offer: `begin`, `before_step` and `finish`. This one saves nothing."""

    def begin(self, step):
        pass

    def before_step(self):
        """What must surround the optimizer step for the save to be right."""
        return nullcontext()

    def finish(self):
        pass


class CkptioBehind(Ckptio, NoSave):
    def begin(self, step):
        self.checkpointer.save(step)

    def finish(self):
        self.checkpointer.wait()


class DcpBehind(NoSave):
    """With a stager that is reused. If it stages on a thread, the step has to wait for that."""

    def __init__(self, base, workload, on_thread=False):
        super().__init__(base, workload)
        self.stager = dcp_stager(on_thread=on_thread)
        self.response = None

    def begin(self, step):
        writer = dcp_writer(self.next_path(step))
        self.response = dcp.async_save(self.workload.tensors, storage_writer=writer, async_stager=self.stager)

    def before_step(self):
        if hasattr(self.response, "staging_completion"):
            self.response.staging_completion.result()
        return nullcontext()

    def finish(self):
        getattr(self.response, "upload_completion", self.response).result()

    def close(self):
        self.stager.close()


class OnThread(NoSave):
    def on_thread(self, work):
        pool = ThreadPoolExecutor(1)
        self.future = pool.submit(work)
        pool.shutdown(wait=False)

    def finish(self):
        self.future.result()


class RawBehind(OnThread):
    """Only the writing: it copies no state, and checks nothing."""

    def __init__(self, base, workload):
        super().__init__(base, workload)
        self.raw = Raw(base, workload)

    def begin(self, step):
        self.on_thread(partial(self.raw.save, step))


class MetaBehind(OnThread):
    """It has no fsync of its own."""

    def __init__(self, base, workload):
        from torch_checkpointing.config import AsyncCheckpointSaverConfig
        from torch_checkpointing.staging import CheckpointStagerConfig

        super().__init__(base, workload)
        staging = CheckpointStagerConfig(use_pinned_memory=False, use_non_blocking_copy=False)
        self.manager = meta_manager(AsyncCheckpointSaverConfig(staging_config=staging))

    def begin(self, step):
        written = self.manager.save(self.next_path(step), {"all": self.workload.tensors})
        self.on_thread(lambda: (written.result(), make_durable(self.path)))

    def before_step(self):
        return self.manager.lock()

    def close(self):
        self.manager.close()


BEHIND = {
    "ckptio": CkptioBehind,
    "raw": RawBehind,
    DCP: DcpBehind,
    "DCP, stager on a thread": lambda base, workload: DcpBehind(base, workload, on_thread=True),
    "torch-checkpointing": MetaBehind,
}


def window(contender, step, work, steps):
    """Seconds blocked, and seconds in all, for one save and the training steps that follow it."""
    started = time.perf_counter()
    contender.begin(step)
    blocked = time.perf_counter() - started
    for _ in range(steps):
        work()
        blocked += step_optimizer(contender.workload.optimizer, contender.before_step)
    total = time.perf_counter() - started
    contender.finish()
    return blocked, total


def cost_to_training(title, workload, contenders, work, rounds, steps=5):
    """Show how long each contender blocks, and how much longer the next steps take than with no save."""
    results = Results(title)
    with scratch() as folder, ExitStack() as stack:
        running = {}
        for number, (name, make) in enumerate(contenders.items()):
            (folder / str(number)).mkdir()
            running[name] = stack.enter_context(closing(make(folder / str(number), workload)))
        for step in range(rounds + 1):
            _, baseline = window(NoSave(folder, workload), step, work, steps if step else 1)
            for name, contender in running.items():
                blocked, total = window(contender, step, work, steps if step else 1)
                if step:
                    if name != "raw":
                        results.add(BLOCKED, name, blocked)
                    results.add("training time lost per checkpoint", name, total - baseline)
                for path in folder.glob("*/*"):
                    if path.name not in ("jobs", "commits"):
                        shutil.rmtree(path)
                os.sync()
    results.show({BLOCKED: 4, "training time lost per checkpoint": 2})
    if DCP in contenders:
        ratio = results.median(BLOCKED, DCP) / results.median(BLOCKED, "ckptio")
        print(f"  blocked: {ratio:.2f}x {DCP}; the target of 4x is {'met' if ratio >= 4 else 'MISSED'}")


def restart(workload, rounds):
    """A job ends in an exception, and a new Checkpointer resumes from the agent that it left."""
    results = Results("A restart on the same node")
    for step in range(1, rounds + 1):
        with scratch() as folder:
            workload.change()
            expected = workload.fingerprint()
            with (
                suppress(InterruptedError),
                ckptio.Checkpointer(folder / "run", workload.state) as checkpointer,
            ):
                checkpointer.save(step, durable=False)
                raise InterruptedError
            for address in protocol.addresses(str(folder / "run")):
                admin.inquire(address, 600, settle=True)  # It commits while a real restart imports torch.
            workload.erase()
            with ckptio.Checkpointer(folder / "run", workload.state) as checkpointer:
                results.add("restore, against a cold load", "ckptio", timed(checkpointer.resume))
                assert checkpointer.resumed.source == "memory" and workload.fingerprint() == expected
            spare = [tensor.clone() for tensor in workload.tensors.values()]
            copy = partial(torch._foreach_copy_, spare, list(workload.tensors.values()))
            results.add("restore, against a cold load", "raw", timed(copy))
            for name, make in {"safetensors": Safetensors, "torch.load": TorchSave}.items():
                peer = make(folder, workload)
                peer.save(name)
                evict(peer.path)
                results.add("restore, against a cold load", name, timed(peer.load))
    results.show({"restore, against a cold load": 4})


def idle_calls():
    """Show what `maybe_save` costs at the steps where no save is due."""
    with scratch() as folder:
        for interval in (10**9, "12h"):
            with ckptio.Checkpointer(folder, {}, save_interval=interval, background=False) as checkpointer:
                seconds = timed(
                    lambda call=checkpointer.maybe_save: [call(step) for step in range(1, 100_001)]
                )
            print(f"maybe_save with nothing to save, interval {interval}: {seconds * 10:.1f} microseconds")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["device", "cpu", "restart"])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    workload = WORKLOADS["large"]()
    if "device" in options.parts:
        cost_to_training("Bound by a device", workload, BEHIND, lambda: time.sleep(0.5), options.rounds)
    if "cpu" in options.parts:
        matrix = torch.randn(1024, 1024)

        def multiply(times):
            for _ in range(times):
                matrix @ matrix

        times = round(0.5 / min(timed(lambda: multiply(1)) for _ in range(5)))
        cost_to_training("Bound by the CPU", workload, BEHIND, lambda: multiply(times), options.rounds)
    if "restart" in options.parts:
        restart(workload, options.rounds)
        idle_calls()


if __name__ == "__main__":
    main()
