"""ckptio and its peers, each with its best settings. Saves are durable; loads fill the live tensors."""

import logging
import os
import warnings

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import ckptio
from benchmarks.measure import make_durable
from benchmarks.raw import Raw, RawS3

logging.getLogger("ckptio").setLevel(logging.WARNING)
warnings.filterwarnings("ignore", module="torch")


class Contender:
    """A tool under test, with `save(step)` and `load()`. It saves under `base`, the last time at `path`."""

    def __init__(self, base, workload):
        self.base = str(base)
        self.workload = workload
        self.path = None

    def next_path(self, step):
        self.path = f"{self.base}/{step}"
        return self.path

    def fill(self, loaded):
        """Copy what a peer has loaded into the live tensors."""
        tensors = self.workload.tensors
        torch._foreach_copy_(list(tensors.values()), [loaded[name] for name in tensors])

    def close(self):
        pass


class Ckptio(Contender):
    """Default settings."""

    def __init__(self, base, workload, **options):
        super().__init__(base, workload)
        self.path = self.base
        self.checkpointer = ckptio.Checkpointer(self.path, workload.state, **options)
        self.checkpointer.resume()

    def save(self, step):
        self.checkpointer.save(step).result()

    def load(self):
        ckptio.load(self.path, self.workload.state)

    def close(self):
        self.checkpointer.close()


class CkptioBlocking(Ckptio):
    """Saves without the agent; loads by starting a Checkpointer and resuming."""

    def __init__(self, base, workload):
        super().__init__(base, workload, background=False)

    def load(self):
        with ckptio.Checkpointer(self.path, self.workload.state, background=False) as checkpointer:
            checkpointer.resume()


class TorchSave(Contender):
    def save(self, step):
        torch.serialization.set_crc32_options(False)
        torch.save(self.workload.tensors, self.next_path(step))
        make_durable(self.path)

    def load(self):
        self.fill(torch.load(self.path, mmap=True, weights_only=True))


class Safetensors(Contender):
    def save(self, step):
        tensors = {name: tensor.contiguous() for name, tensor in self.workload.tensors.items()}
        safetensors.torch.save_file(tensors, self.next_path(step))
        make_durable(self.path)

    def load(self):
        self.fill(safetensors.torch.load_file(self.path))


def dcp_writer(path):
    """DCP's fastest writer for a folder, or for an S3 URL that of Amazon's s3torchconnector."""
    if not path.startswith("s3://"):
        return dcp.FileSystemWriter(path, thread_count=4)
    from s3torchconnector.dcp import S3StorageWriter

    return _connected(S3StorageWriter(os.environ["AWS_REGION"], path, thread_count=4))


def dcp_reader(path):
    if not path.startswith("s3://"):
        return dcp.FileSystemReader(path)
    from s3torchconnector.dcp import S3StorageReader

    return _connected(S3StorageReader(os.environ["AWS_REGION"], path))


def _connected(storage):
    """Point a reader or a writer of s3torchconnector at the benchmark's own server."""
    from s3torchconnector import S3ClientConfig
    from s3torchconnector._s3client import S3Client

    config = S3ClientConfig(force_path_style=True)
    endpoint = os.environ["AWS_ENDPOINT_URL"]
    storage.fs._client = S3Client(os.environ["AWS_REGION"], endpoint=endpoint, s3client_config=config)
    return storage


def dcp_stager(*, on_thread):
    """A stager for state in host memory. It keeps its buffers from one save to the next."""
    options = StagingOptions(
        use_pinned_memory=False,
        use_shared_memory=False,
        use_async_staging=on_thread,
        use_non_blocking_copy=False,
    )
    return DefaultStager(options)


class Dcp(Contender):
    def save(self, step):
        dcp.save(self.workload.tensors, storage_writer=dcp_writer(self.next_path(step)))

    def load(self):
        dcp.load(self.workload.tensors, storage_reader=dcp_reader(self.path))


class TorchSnapshot(Contender):
    def save(self, step):
        import torchsnapshot

        torchsnapshot.Snapshot.take(
            self.next_path(step), {"all": torchsnapshot.StateDict(self.workload.tensors)}
        )
        make_durable(self.path)

    def load(self):
        import torchsnapshot

        torchsnapshot.Snapshot(self.path).restore({"all": torchsnapshot.StateDict(self.workload.tensors)})


def meta_manager(saver_config):
    """A manager of Meta's torch-checkpointing."""
    from torch_checkpointing import CheckpointManager
    from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

    storage = LocalFileSystemStorageConfig(use_direct_io=False)
    return CheckpointManager.Config(save=saver_config, storage_config=storage).build()


class TorchCheckpointing(Contender):
    def __init__(self, base, workload):
        from torch_checkpointing.config import SyncCheckpointSaverConfig

        super().__init__(base, workload)
        self.manager = meta_manager(SyncCheckpointSaverConfig())

    def save(self, step):
        self.manager.save(self.next_path(step), {"all": self.workload.tensors})
        make_durable(self.path)

    def load(self):
        self.manager.load(self.path, {"all": self.workload.tensors})

    def close(self):
        self.manager.close()


ON_DISK = {
    "ckptio": Ckptio,
    "ckptio, no agent, resume()": CkptioBlocking,
    "raw": Raw,
    "safetensors": Safetensors,
    "torch.save": TorchSave,
    "DCP": Dcp,
    "TorchSnapshot": TorchSnapshot,
    "torch-checkpointing": TorchCheckpointing,
}
ON_S3 = {
    "ckptio": Ckptio,
    "ckptio, no agent, resume()": CkptioBlocking,
    "raw": RawS3,
    "DCP + s3torchconnector": Dcp,
}
