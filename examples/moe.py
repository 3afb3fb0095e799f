"""A full fine-tune of a 30B mixture of experts at 32k tokens. It needs the extra `examples`.

The model has the shape of Qwen3-30B-A3B. Find GPUs for it on a laptop, offline:

    optracker plan examples/moe.py
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

parser = argparse.ArgumentParser()
parser.add_argument("--model", default=str(Path(__file__).with_name("moe-30b")))

model = AutoModelForCausalLM.from_pretrained(
    parser.parse_args().model,
    dtype=torch.bfloat16,
    attn_implementation="sdpa",
    experts_implementation="grouped_mm",
    output_router_logits=True,  # adds the load-balancing loss
    use_cache=False,
)
tokens = torch.randint(32_000, (32_768,))
samples = [{"input_ids": tokens, "labels": tokens}] * 10_000  # in place of your tokenized data
arguments = TrainingArguments(
    "checkpoints",
    num_train_epochs=1,
    per_device_train_batch_size=1,
    gradient_accumulation_steps=32,
    learning_rate=1e-5,
    bf16=True,
    gradient_checkpointing=True,
)
trainer = Trainer(model, arguments, train_dataset=samples)
trainer.train()
