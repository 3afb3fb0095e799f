"""A LoRA fine-tune of an 8B Llama, written for 8 GPUs. It needs the extra `examples`.

Budget it on a laptop, offline and without the weights:

    optracker dry-run examples/finetune.py
"""

import argparse
from pathlib import Path

import pytorch_lightning as pl
import torch
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM


class FineTune(pl.LightningModule):
    def __init__(self, name):
        super().__init__()
        model = AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.bfloat16, attn_implementation="flash_attention_2", use_cache=False
        )
        model.activation_checkpointing_enable()
        self.model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear")).train()

    def training_step(self, tokens):
        loss = self.model(input_ids=tokens, labels=tokens).loss
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self):
        adapters = [weight for weight in self.parameters() if weight.requires_grad]
        return torch.optim.AdamW(adapters, lr=1e-4, fused=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", default=str(Path(__file__).with_name("llama-8b")))
    name = parser.parse_args().model

    samples = [torch.randint(32_000, (2048,))] * 50_000  # in place of your tokenized data
    trainer = pl.Trainer(
        accelerator="gpu", devices=8, precision="bf16-true", accumulate_grad_batches=8, max_epochs=3
    )
    trainer.fit(FineTune(name), DataLoader(samples, batch_size=1, pin_memory=True))
