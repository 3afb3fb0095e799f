"""Trains a UNet to segment images, and keeps a moving average of its weights."""

import copy

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

BATCH, SIZE, WIDTH, CLASSES = 16, 256, 64, 8


def convolutions(before, after):
    return nn.Sequential(
        *(nn.Conv2d(before, after, 3, padding=1, bias=False), nn.BatchNorm2d(after), nn.ReLU(True)),
        *(nn.Conv2d(after, after, 3, padding=1, bias=False), nn.BatchNorm2d(after), nn.ReLU(True)),
    )


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        widths = [WIDTH * 2**level for level in range(4)]
        self.stem, self.out = convolutions(3, WIDTH), nn.Conv2d(WIDTH, CLASSES, 1)
        self.down = nn.ModuleList(convolutions(w, 2 * w) for w in widths)
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * w, w, 2, 2) for w in widths[::-1])
        self.merge = nn.ModuleList(convolutions(2 * w, w) for w in widths[::-1])

    def forward(self, x):
        x, skips = self.stem(x), []
        for down in self.down:
            skips.append(x)
            x = down(F.max_pool2d(x, 2))
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([up(x), skips.pop()], dim=1))
        return self.out(x)


def dice_loss(probabilities, masks):
    truth = masks[:, None] == torch.arange(CLASSES, device=masks.device)[:, None, None]
    overlap = (probabilities * truth).sum((2, 3))
    return 1 - (2 * overlap / (probabilities.sum((2, 3)) + truth.sum((2, 3)) + 1)).mean()


class Segmentation(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = UNet()
        self.net.to(memory_format=torch.channels_last)
        self.average = copy.deepcopy(self.net).requires_grad_(False)

    def training_step(self, batch):
        images, masks = batch
        images = images.contiguous(memory_format=torch.channels_last)
        logits = self.net(images / 255)
        loss = dice_loss(logits.softmax(1), masks)
        self.log("loss", loss)
        return loss

    @torch.no_grad()
    def on_train_batch_end(self, outputs, batch, batch_idx):
        torch._foreach_lerp_(list(self.average.parameters()), list(self.net.parameters()), 0.001)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.net.parameters(), fused=True)


if __name__ == "__main__":
    images = torch.randint(256, (1, 3, SIZE, SIZE), dtype=torch.uint8).expand(8192, -1, -1, -1)
    masks = torch.randint(CLASSES, (1, SIZE, SIZE), dtype=torch.uint8).expand(8192, -1, -1)
    data = TensorDataset(images, masks)
    loader = DataLoader(data, BATCH, num_workers=4, pin_memory=True, persistent_workers=True)
    trainer = pl.Trainer(devices=1, precision="bf16-mixed", max_epochs=50)
    trainer.fit(Segmentation(), loader)
