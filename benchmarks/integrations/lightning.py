"""ckptio beside `Trainer.save_checkpoint` and what `fit(ckpt_path=...)` does to load."""

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader

from benchmarks.integrations.sides import Side, network
from benchmarks.integrations.trainers import batches, compare
from ckptio.integrations.lightning import CkptioCallback


def train(url, layers, measure):
    callback = CkptioCallback(url, keep_last=1)

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = network(layers)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

        def training_step(self, batch):
            return self.net(batch["x"]).square().mean()

        def on_train_batch_end(self, *args):
            connector = trainer._checkpoint_connector

            def save(path):
                trainer.save_checkpoint(path / "state.ckpt", weights_only=False)

            def load(path):
                connector.resume_start(path / "state.ckpt")
                connector.restore_model()
                connector.restore_optimizers_and_schedulers()
                connector.resume_end()

            measure(Side(save, load), callback, self, trainer.optimizers[0])

    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = pl.Trainer(accelerator="cpu", max_epochs=1, callbacks=[callback], **quiet)
    trainer.fit(Module(), DataLoader(batches(), 2))


if __name__ == "__main__":
    compare("Lightning", train)
