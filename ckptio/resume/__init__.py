"""Where the data stands: `ckptio.resumable`, and the same for the loaders of trainers.

Follow one loop over a wrapped loader from the top down:

    loader.py           `Resumable`, the wrapper that the script holds and the checkpointer saves
    loops/              decides whether the loop trains, evaluates or peeks, and so where it starts and what it skips
    driver.py           `LoaderDriver` starts an iteration from that position
    epoch.py            `EpochIterator` hands out tasks, and moves the position with each batch
    order.py            `SampleOrder` says what each batch holds; samplers.py and streaming.py extend it
    readers/            `BatchReader` fetches the batch, in this process or in a worker

Beside that path:

    loader_handlers.py  how a checkpointer saves and restores the wrappers
    fitting.py          checks a saved position (`format/position.py`) against today's loader
    repartition.py      divides the rest of an epoch among new ranks
    trainer_loaders.py  the wrapper for Lightning, Composer, Accelerate and Hugging Face's Trainer
    subclasses.py       runs the `__iter__` of a subclass of `DataLoader`
    introspection/      finds and saves the state that the user's objects keep
    rng/                records what those objects draw from the global random generators
    libraries/          what Hugging Face datasets, mosaicml-streaming and webdataset need

An *iteration* is one `iter(loader)` and the batches read from it. It is an *epoch* unless it is a *peek* at a
few batches, or an evaluation over the training loader. A *reader* is a worker, or the training process of a
loader without workers. To *replay* is to read again up to a position, and drop what is read.
"""
