"""Starts ranks from a process that has imported the data libraries, which take seconds, once."""

import atexit
import multiprocessing
import os

from tests.support import ranks


def _rank(function, /, *args, **kwargs):
    import torch.distributed as dist

    atexit._clear()
    try:
        result = function(*args, **kwargs)
        if dist.is_initialized():
            dist.barrier()
        return result
    finally:
        atexit._run_exitfuncs()  # Streaming frees its shared memory at exit, which these ranks skip.


def _serve(pipe):
    import datasets  # noqa: F401
    import streaming  # noqa: F401
    import torchdata.stateful_dataloader  # noqa: F401

    import ckptio

    assert ckptio.Checkpointer
    assert ckptio.resumable
    ranks.CONTEXT = multiprocessing.get_context("fork")
    while request := pipe.recv():
        how, environment, world, args, kwargs = request
        os.environ.clear()
        os.environ.update(environment)
        try:
            pipe.send((True, getattr(ranks, how)(world, _rank, *args, **kwargs)))
        except BaseException as error:
            pipe.send((False, error))


class Host:
    """`run` and `outcomes` are those of `tests.support.ranks`."""

    def __enter__(self):
        self._pipe, theirs = ranks.CONTEXT.Pipe()
        self._process = ranks.CONTEXT.Process(target=_serve, args=(theirs,))
        self._process.start()
        theirs.close()
        return self

    def __exit__(self, *_):
        self._pipe.send(None)
        self._process.join(10)
        self._process.kill()

    def _ask(self, how, world, args, kwargs):
        self._pipe.send((how, dict(os.environ), world, args, kwargs))
        succeeded, result = self._pipe.recv()
        if not succeeded:
            raise result
        return result

    def run(self, world, *args, **kwargs):
        return self._ask("run", world, args, kwargs)

    def outcomes(self, world, *args, **kwargs):
        return self._ask("outcomes", world, args, kwargs)
