"""A full fine-tune of a 30B mixture of experts at 32k tokens. It needs transformers.

The model has the shape of Qwen3-30B-A3B. Find GPUs for it on a laptop, offline:

    optracker plan examples/moe.py
"""

import argparse
from pathlib import Path

import pytorch_lightning as pl
import torch
from pytorch_lightning.strategies import FSDPStrategy
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import GradientCheckpointingLayer


class FineTune(pl.LightningModule):
    def __init__(self, name):
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(
            name,
            dtype=torch.bfloat16,
            attn_implementation="sdpa",
            experts_implementation="grouped_mm",
            output_router_logits=True,  # adds the load-balancing loss
            use_cache=False,
        ).train()
        self.model.gradient_checkpointing_enable({"use_reentrant": False})

    def training_step(self, tokens):
        loss = self.model(input_ids=tokens, labels=tokens).loss
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-5, fused=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", default=str(Path(__file__).with_name("moe-30b")))
    name = parser.parse_args().model

    samples = [torch.randint(32_000, (32_768,))] * 10_000  # in place of your tokenized data
    trainer = pl.Trainer(
        accelerator="gpu",
        devices=8,
        strategy=FSDPStrategy(auto_wrap_policy={GradientCheckpointingLayer}),
        precision="bf16-true",
        max_epochs=1,
    )
    trainer.fit(FineTune(name), DataLoader(samples, batch_size=1, pin_memory=True))
