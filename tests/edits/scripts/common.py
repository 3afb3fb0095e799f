"""The model and the data of the scripts beside it.

JOB_MODEL chooses the model. JOB_SIZE=large is for a dry run, in which the model must outweigh
a GPU's fixed costs. Training on a CPU takes the small one, which has the same modules.
"""

import json
import os
from pathlib import Path

import torch
from torch import nn

IS_LARGE = os.environ["JOB_SIZE"] == "large"
WIDTH, LENGTH, VOCABULARY = (2048, 1024, 32_000) if IS_LARGE else (32, 12, 64)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# With so large an epsilon, Adam notices a gradient that has the wrong scale.
ADAM = {"lr": 1.0, "eps": 1.0, "weight_decay": 0.0}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(4)))
        self.head = nn.Linear(WIDTH, VOCABULARY)
        if os.environ["JOB_MODEL"] == "unused":
            self.spare = nn.Linear(8, 8)

    def forward(self, input_ids, attention_mask, labels, **_):  # as transformers' classifiers do
        logits = self.head(self.blocks(self.embedding(input_ids)))
        return {"loss": nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())}


def make_model():
    torch.manual_seed(0)
    kind = os.environ["JOB_MODEL"]
    if kind == "experts":
        return make_experts()
    if not kind.startswith("lora"):
        return Net()
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "vocab_size": VOCABULARY}
    heads = {"num_hidden_layers": 8, "num_attention_heads": 16 if IS_LARGE else 4}
    decoder = LlamaForCausalLM(LlamaConfig(**sizes, **heads, initializer_range=0.2))
    decoder.config.use_cache = kind != "lora, unpadded"
    if kind == "lora, on bf16":  # peft keeps the adapters in fp32
        decoder.bfloat16()
    if kind == "lora, checkpointed":
        decoder.gradient_checkpointing_enable({"use_reentrant": False})
    adapters = LoraConfig(r=2, target_modules=["q_proj", "v_proj", "o_proj", "up_proj"])
    return get_peft_model(decoder, adapters).train(kind != "lora, in eval mode")


def make_experts():
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "vocab_size": VOCABULARY}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 8, "num_local_experts": 4}
    return MixtralForCausalLM(MixtralConfig(**sizes, **counts, initializer_range=0.2))


def make_samples():
    """Texts of three lengths. Each has as many labels, so that any split has the same mean loss."""
    samples, lengths = [], 1 if os.environ["JOB_MODEL"] == "lora, unpadded" else 3
    for number in range(32):
        positions, length = torch.arange(LENGTH), LENGTH - number % lengths
        tokens = (positions * (number % 5 + 1) + number) % VOCABULARY
        has_label = (positions >= length - LENGTH // 2) & (positions < length)
        mask, labels = (positions < length).long(), torch.where(has_label, tokens, -100)
        samples.append({"input_ids": tokens, "attention_mask": mask, "labels": labels})
    return samples


def trained(model):
    return [weight for weight in model.parameters() if weight.requires_grad]


def report(model, steps):
    """Write the run's length, and the loss on all samples before it and after."""
    batch = torch.utils.data.default_collate(make_samples())
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        first, last = (each(**batch)["loss"].item() for each in (make_model(), model))
    result = {"steps": steps, "first_loss": first, "loss": last}
    Path(f"result-{os.environ.get('RANK', 0)}.json").write_text(json.dumps(result))
