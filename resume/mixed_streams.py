"""Three mixed streams and an evaluation, in S3: python -m resume.mixed_streams [--upload | --kill-at STEP]"""

import argparse
import tempfile
from pathlib import Path

import fsspec
import torch
from omegaconf import OmegaConf
from streaming import MDSWriter, Stream, StreamingDataLoader, StreamingDataset
from torch.utils.data import default_collate

import ckptio
from resume import toy

CONFIG = Path(__file__).with_suffix(".yaml")


def upload():
    data = OmegaConf.load(CONFIG).data
    storage = fsspec.filesystem("s3", skip_instance_cache=True)
    for number, name in enumerate([*data.mix, "eval"]):
        with tempfile.TemporaryDirectory() as folder:
            with MDSWriter(out=folder, columns={"number": "int"}, size_limit=1024) as writer:
                for row in range(32 if name == "eval" else 128):
                    writer.write({"number": 1000 * number + row})
            for file in Path(folder).iterdir():
                storage.put_file(file, f"{data.remote}/{name}/{file.name}")


def collate(rows):
    return default_collate([toy.example(int(row["number"])) for row in rows])


def build_loader(config, proportions, workers, **options):
    data = config.data
    streams = [
        Stream(remote=f"{data.remote}/{name}", local=f"{data.cache}/{name}", proportion=proportion)
        for name, proportion in proportions.items()
    ]
    dataset = StreamingDataset(streams=streams, batch_size=config.batch_size, **options)
    loader = StreamingDataLoader(dataset, config.batch_size, num_workers=workers, collate_fn=collate)
    return ckptio.resumable(loader)


@torch.no_grad()
def evaluate(model, evals):
    model.eval()
    losses = [torch.nn.functional.mse_loss(model(inputs), targets) for inputs, targets in evals]
    model.train()
    return torch.stack(losses).mean().item()


def main(kill_at=None):
    config = OmegaConf.load(CONFIG)
    torch.manual_seed(0)
    model = toy.build_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    train = build_loader(config, config.data.mix, workers=1, shuffle=True, epoch_size=config.data.epoch_size)
    evals = build_loader(config, {"eval": None}, workers=0)

    state = {"model": model, "optimizer": optimizer, "train": train, "eval": evals}
    with ckptio.Checkpointer.from_yaml(CONFIG, state) as ckpt:
        step = ckpt.resume()
        for _ in range(train.epoch, config.epochs):
            for batch in train:
                toy.update(model, optimizer, batch)
                step += 1
                if step % config.eval_interval == 0:
                    print(f"step {step}: eval loss {evaluate(model, evals):.4f}", flush=True)
                ckpt.maybe_save(step)  # Last in the loop: a resumed run goes on with the next batch.
                if step == kill_at:
                    toy.die()
    return f"step {step}, weights {toy.weights_digest(model)}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--upload", action="store_true", help="write the shards to the bucket, and stop")
    parser.add_argument("--kill-at", type=int, metavar="STEP")
    arguments = parser.parse_args()
    if arguments.upload:
        upload()
    else:
        print(main(arguments.kill_at))
