"""Fine-tunes a Llama with LoRA."""

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, LlamaConfig

BATCH, LENGTH, WIDTH, LAYERS, HEADS = 4, 1024, 2048, 16, 16
VOCABULARY = 32000


class LoRA(nn.Module):
    def __init__(self, base, rank=16):
        super().__init__()
        self.base = base
        self.a = nn.Linear(base.in_features, rank, bias=False)
        self.b = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.b.weight)

    def forward(self, x):
        return self.base(x) + self.b(self.a(x))


class FineTuning(pl.LightningModule):
    def __init__(self):
        super().__init__()
        config = LlamaConfig(
            vocab_size=VOCABULARY,
            hidden_size=WIDTH,
            intermediate_size=WIDTH * 11 // 4,
            num_hidden_layers=LAYERS,
            num_attention_heads=HEADS,
            use_cache=False,
        )
        self.model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        self.model.requires_grad_(False)
        for layer in self.model.model.layers:
            attention = layer.self_attn
            attention.q_proj, attention.v_proj = LoRA(attention.q_proj), LoRA(attention.v_proj)

    def training_step(self, batch):
        loss = self.model(**batch).loss
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        trained = [p for p in self.parameters() if p.requires_grad]
        return torch.optim.AdamW(trained, lr=1e-4, fused=True)


def collate(documents):
    length = max(map(len, documents))
    ids = torch.zeros(len(documents), length, dtype=torch.long)
    for row, document in zip(ids, documents, strict=True):
        row[: len(document)] = document
    mask = ids != 0
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


if __name__ == "__main__":
    lengths = [LENGTH] * 2048
    documents = [torch.randint(1, VOCABULARY, (length,)) for length in lengths]
    loader = DataLoader(
        documents,
        BATCH,
        collate_fn=collate,
        num_workers=2,
        pin_memory=True,
        persistent_workers=True,
    )
    trainer = pl.Trainer(devices=1, precision="bf16-mixed", max_steps=5000)
    trainer.fit(FineTuning(), loader)
