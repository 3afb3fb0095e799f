"""Trains a ResNet-18 to classify images."""

import numpy as np
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

BATCH, SIZE, WIDTH, CLASSES = 256, 224, 64, 1000

torch.backends.cudnn.benchmark = True


class Block(nn.Module):
    def __init__(self, before, after, stride):
        super().__init__()
        self.conv1 = nn.Conv2d(before, after, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(after, after, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(after), nn.BatchNorm2d(after)
        self.skip = nn.Identity() if stride == 1 else nn.Conv2d(before, after, 1, stride)

    def forward(self, x):
        y = F.relu(self.bn1(self.conv1(x)), inplace=True)
        return F.relu(self.bn2(self.conv2(y)) + self.skip(x), inplace=True)


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        layers = [nn.Conv2d(3, WIDTH, 7, 2, 3, bias=False), nn.BatchNorm2d(WIDTH), nn.ReLU(True)]
        layers += [nn.MaxPool2d(3, 2, 1), Block(WIDTH, WIDTH, 1), Block(WIDTH, WIDTH, 1)]
        for width in (2 * WIDTH, 4 * WIDTH, 8 * WIDTH):
            layers += [Block(width // 2, width, 2), Block(width, width, 1)]
        self.backbone = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.head = nn.Linear(8 * WIDTH, CLASSES)
        self.to(memory_format=torch.channels_last)

    def training_step(self, batch):
        images, labels = batch
        images = images.float() / 255
        images = images.contiguous(memory_format=torch.channels_last)
        features = self.backbone(images)
        loss = F.cross_entropy(self.head(features), labels)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        trained = [p for p in self.parameters() if p.requires_grad]
        return torch.optim.SGD(trained, lr=0.1, momentum=0.9, fused=True)


class Photos(Dataset):
    def __init__(self):
        self.pixels = np.random.default_rng(0).integers(256, size=(16, 3, SIZE, SIZE), dtype="u1")

    def __len__(self):
        return 1_280_000

    def __getitem__(self, index):
        image = self.pixels[index % 16]
        return image, index % CLASSES


if __name__ == "__main__":
    loader = DataLoader(
        Photos(),
        BATCH,
        num_workers=12,
        pin_memory=True,
        persistent_workers=True,
    )
    trainer = pl.Trainer(devices=1, precision="bf16-mixed", max_epochs=10)
    trainer.fit(Classifier(), loader)
