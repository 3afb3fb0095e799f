"""Trains an LSTM to predict the next word of a sentence."""

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

BATCH, LENGTH, WIDTH, VOCABULARY = 128, 64, 1024, 8192


class LanguageModel(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH, padding_idx=0)
        self.lstm = nn.LSTM(WIDTH, WIDTH, num_layers=2, batch_first=True)
        self.decoder = nn.Linear(WIDTH, VOCABULARY)

    def training_step(self, batch):
        words, targets = batch
        states, _ = self.lstm(self.embedding(words))
        logits = self.decoder(states)
        loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=0)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), fused=True)


def collate(sentences):
    words = pad_sequence(sentences, batch_first=True)
    return words[:, :-1].contiguous(), words[:, 1:].contiguous()


if __name__ == "__main__":
    text = torch.randint(1, VOCABULARY, (2048, LENGTH + 1))
    sentences = [row[: LENGTH + 1 - index % 4] for index, row in enumerate(text)] * 16
    loader = DataLoader(
        sentences,
        BATCH,
        collate_fn=collate,
        num_workers=4,
        pin_memory=True,
        persistent_workers=True,
    )
    trainer = pl.Trainer(devices=1, precision="bf16-mixed", max_steps=50_000)
    trainer.fit(LanguageModel(), loader)
