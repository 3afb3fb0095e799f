"""Trains a ViT-B/16 to classify images."""

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

BATCH, SIZE, WIDTH, LAYERS, HEADS = 128, 224, 768, 12, 12
HIDDEN = 4 * WIDTH

torch.set_float32_matmul_precision("high")


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.proj = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4).unbind(0)
        x = F.scaled_dot_product_attention(q, k, v)
        return self.proj(x.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2, self.attn = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH), Attention()
        self.mlp = nn.Sequential(nn.Linear(WIDTH, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, WIDTH))

    def forward(self, x):
        x = x + self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class ViT(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(3, WIDTH, 16, 16)
        self.positions = nn.Parameter(torch.zeros((SIZE // 16) ** 2, WIDTH))
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 1000)

    def training_step(self, batch):
        images, labels = batch
        x = self.patches(images / 255).flatten(2).transpose(1, 2) + self.positions
        for block in self.blocks:
            x = block(x)
        features = self.norm(x)
        loss = F.cross_entropy(self.head(features.mean(1)), labels)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), fused=True)


if __name__ == "__main__":
    images = torch.randint(256, (1, 3, SIZE, SIZE), dtype=torch.uint8).expand(640_000, -1, -1, -1)
    data = TensorDataset(images, torch.randint(1000, (640_000,)))
    loader = DataLoader(data, BATCH, num_workers=8, pin_memory=True, persistent_workers=True)
    trainer = pl.Trainer(
        devices=1,
        precision="bf16-mixed",
        max_epochs=10,
    )
    trainer.fit(ViT(), loader)
