"""A Lightning job, which also runs as a script: python -m tests.torch.jobs ADDRESS MODEL FOLDER."""

import os
import signal
import sys
from pathlib import Path

import lightning
import torch

import bnserve
from tests.torch.nets import conv_net

STEPS, CHECKPOINT_STEP, KILL_STEP = 8, 4, 6


class Job(lightning.LightningModule):
    """Trains the same net on the same batches every time. With no address, it stays plain."""

    def __init__(self, address=None, model=None, kill=False, **options):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.data = conv_net(), torch.randn(STEPS, 4, 2, 5, 5, dtype=torch.float64)
        self.address, self.model, self.kill, self.options = address, model, kill, options

    def on_fit_start(self):
        """By now Lightning has started the ranks, and loaded any checkpoint."""
        if self.address:
            client = bnserve.connect(self.address)
            bnserve.torch.convert(self.net, client, self.model, local=True, **self.options)

    def training_step(self, _):
        if self.kill and self.global_step == KILL_STEP:
            bnserve.torch.push(self.net)
            os.kill(os.getpid(), signal.SIGKILL)
        x = self.data[self.global_step, self.global_rank :: self.trainer.world_size]
        return self.net(x).sin().mean()

    def validation_step(self, _):
        self.log("loss", self.net(self.data[0]).sin().mean(), batch_size=1, sync_dist=True)

    def on_fit_end(self):
        if self.address:
            bnserve.torch.revert(self.net)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit(job, folder, ckpt_path=None, **options):
    """Train in epochs of two steps, and validate after each."""
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = {"enable_checkpointing": False, "use_distributed_sampler": False} | options
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=STEPS // 2, default_root_dir=folder, **quiet, **options
    )
    trainer.fit(job, torch.zeros(2), torch.zeros(1), ckpt_path=ckpt_path)
    return trainer


if __name__ == "__main__":
    address, model, folder = sys.argv[1:]
    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        Path(folder), "saved", every_n_epochs=CHECKPOINT_STEP // 2
    )
    fit(Job(address, model, kill=True), folder, callbacks=[saver], enable_checkpointing=True)
