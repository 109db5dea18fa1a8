"""Lightning's DDP, which starts its own ranks. It knows nothing of allhands, unless a backend is named."""

import sys

import lightning
import torch
from lightning.pytorch.strategies import DDPStrategy

import regression


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.losses = regression.model(), []

    def training_step(self, batch):
        loss = torch.nn.functional.mse_loss(self.model(batch[0]), batch[1])
        self.log("loss", loss, sync_dist=True)
        # Under any name but "gloo", Lightning asks for the mean of this bool.
        assert self.trainer.strategy.reduce(torch.tensor(self.global_rank == 0))
        self.losses.append(self.all_gather(loss).mean().item())
        return loss

    def configure_optimizers(self):
        return regression.optimizer(self.model)


strategy = DDPStrategy(process_group_backend=sys.argv[1]) if sys.argv[1:] else "ddp"
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=2,
    strategy=strategy,
    max_epochs=1,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
trainer.fit(module := Regression(), regression.batches())
regression.report("Lightning", module.losses, trainer.global_rank)
