"""ckptio beside the functions behind Composer's `save_folder` and `load_path`."""

import torch
from composer import Callback, ComposerModel, Trainer
from composer.utils import checkpoint
from torch.utils.data import DataLoader

from benchmarks.integrations.sides import Side, network
from benchmarks.integrations.trainers import batches, compare
from ckptio.integrations.composer import CkptioCallback


class Model(ComposerModel):
    def __init__(self, layers):
        super().__init__()
        self.net = network(layers)

    def forward(self, batch):
        return self.net(batch["x"])

    def loss(self, outputs, batch):
        return outputs.square().mean()


def train(url, layers, measure):
    model, callback = Model(layers), CkptioCallback(url, keep_last=1)
    optimizer = torch.optim.AdamW(model.parameters())

    class Measure(Callback):
        def batch_end(self, state, logger):
            def save(path):
                checkpoint.save_checkpoint(state, str(path / "state.pt"))

            def load(path):
                checkpoint.load_checkpoint(str(path / "state.pt"), state, logger, progress_bar=False)

            measure(Side(save, load), callback, model, optimizer)

    trainer = Trainer(
        model=model,
        optimizers=optimizer,
        train_dataloader=DataLoader(batches(), 2),
        max_duration="1ep",
        callbacks=[Measure(), callback],
        progress_bar=False,
        device="cpu",
    )
    try:
        trainer.fit()
    finally:
        trainer.close()


if __name__ == "__main__":
    compare("Composer", train)
