"""Trains an MLP on a table."""

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

BATCH, WIDTH, LAYERS = 64, 128, 3
BATCHES = 256

torch.set_float32_matmul_precision("high")


class Tabular(pl.LightningModule):
    def __init__(self):
        super().__init__()
        layers = [nn.Linear(64, WIDTH), nn.ReLU()]
        for _ in range(LAYERS):
            layers += [nn.Linear(WIDTH, WIDTH), nn.ReLU()]
        self.net = nn.Sequential(*layers, nn.Linear(WIDTH, 8))

    def training_step(self, batch):
        rows, labels = batch
        logits = self.net(rows)
        loss = F.cross_entropy(logits, labels)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), fused=True)


if __name__ == "__main__":
    data = TensorDataset(torch.randn(BATCHES, BATCH, 64), torch.randint(8, (BATCHES, BATCH)))
    loader = DataLoader(data, batch_size=None, pin_memory=True)
    trainer = pl.Trainer(
        devices=1,
        precision="bf16-mixed",
        max_steps=60,
        logger=False,
    )
    trainer.fit(Tabular(), loader)
