"""GPT-2 with AdamW under FSDP2 on 2 and 4 ranks, and moved between them, beside DCP: python -m benchmarks.ranks"""

import time

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import ckptio
from benchmarks import contenders  # noqa: F401  (It quiets the logs.)
from benchmarks.measure import Results, evict, scratch
from benchmarks.raw import Raw
from benchmarks.workloads import gpt2_model, with_adamw
from harness.ranks import CONTEXT, Job

ROUNDS = 3


def together(work):
    """The seconds until all ranks have done their work."""
    dist.barrier()
    started = time.perf_counter()
    work()
    dist.barrier()
    return time.perf_counter() - started


def job(folder, sources):
    """Save under this world size, and load what the world sizes in `sources` saved."""
    world, model = dist.get_world_size(), gpt2_model()
    fully_shard(model, mesh=init_device_mesh("cpu", (world,)))
    workload = with_adamw(model)
    local = workload.local()

    def fingerprint():
        """The same at every world size: shards add up, and a scalar counts on the first rank alone."""
        sums = zip(local.fingerprint(), local.tensors.values(), strict=True)
        total = torch.tensor([own if tensor.ndim or dist.get_rank() == 0 else 0 for own, tensor in sums])
        dist.all_reduce(total)
        return (total % (1 << 32)).tolist()

    samples = []
    raw = Raw(folder, workload)

    def on_first(work):
        return lambda: None if dist.get_rank() else work()

    with ckptio.Checkpointer(folder / f"ckptio-{world}", workload.state, keep_last=1) as checkpointer:
        checkpointer.resume()
        for step in range(ROUNDS + 1):
            local.change()
            writer = dcp.FileSystemWriter(folder / f"DCP-{world}-{step}", thread_count=max(4 // world, 1))
            saves = {
                "ckptio": lambda step=step: checkpointer.save(step).result(),
                "DCP": lambda writer=writer: dcp.save(workload.tensors, storage_writer=writer),
                "raw": on_first(lambda step=step: raw.save(f"raw-{world}-{step}")),
            }
            for name, save in saves.items():
                seconds = together(save)
                checkpointer.wait()
                if step:  # The first round warms up.
                    samples.append((f"save on {world} ranks", name, seconds))
    sources = {**sources, world: fingerprint()}
    for saved, expected in sources.items():
        loads = {
            "ckptio": lambda saved=saved: ckptio.load(folder / f"ckptio-{saved}", workload.state),
            "DCP": lambda saved=saved: dcp.load(
                workload.tensors, checkpoint_id=folder / f"DCP-{saved}-{ROUNDS}"
            ),
            "raw": on_first(raw.load),
        }
        for name, load in list(loads.items()) * ROUNDS:
            local.erase()
            evict(folder)
            samples.append((f"cold load of {saved} ranks' checkpoint on {world}", name, together(load)))
            assert name == "raw" or fingerprint() == expected, f"{name} loaded wrong values"
    return samples, sources


def main():
    CONTEXT.set_forkserver_preload(
        ["benchmarks.contenders", "torch.distributed.fsdp", "transformers.models.gpt2.modeling_gpt2"]
    )
    results, sources = Results("FSDP2, 1.49 GB over all ranks"), {}
    with scratch() as folder:
        for world in (2, 4):
            outcome = Job(world, job, folder, sources).outcomes(900)[0]
            if isinstance(outcome, BaseException):
                raise outcome
            samples, sources = outcome
            for sample in samples:
                results.add(*sample)
    results.show()


if __name__ == "__main__":
    main()
