"""A job: a model, its batch and its what-ifs, built for real or as a dry run."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torch.nn import functional

from optracker import Device, Prediction, Trace, dry_run, predict

_VOCABULARY_IN_USE = 320  # the smallest of any model here


class Job(NamedTuple):
    """`model` is "timm/NAME", "torchvision/NAME", "lstm" or a key of `LANGUAGE_MODELS`.

    `size` is the side of an image or the length of a sequence. Image models train with SGD and
    momentum, the others with AdamW. `tf32` covers matmuls and cuDNN, and `tuned` is
    `cudnn.benchmark`. `by_block` compiles each block by itself, and not the head or the loss.
    """

    model: str
    batch_size: int
    size: int
    precision: str = "bf16-mixed"
    tf32: bool = False
    channels_last: bool = False
    tuned: bool = False
    stage: str = "train"
    lora_rank: int = 0
    accumulation: int = 1
    checkpointing: str = "none"
    compile: bool | str = False
    by_block: bool = False
    optimizer: str = "foreach"
    attention: str | None = None
    quantize: str | None = None
    fp8: str | None = None

    @property
    def sees_images(self) -> bool:
        return "/" in self.model

    @property
    def name(self) -> str:
        changed = [
            key if value is True else f"{key}={value}"
            for key, value in list(self._asdict().items())[4:]
            if value != self._field_defaults[key]
        ]
        return "-".join([self.model.replace("/", "."), *map(str, self[1:4]), *changed])

    @property
    def traced(self) -> "Job":
        """The job whose dry run `what_ifs` turn into this one."""
        precision = self.precision if self.precision.endswith("true") else "32-true"
        kept = ("channels_last", "tuned", "stage", "lora_rank")
        return Job(*self[:3], precision, **{key: getattr(self, key) for key in kept})

    @property
    def is_plain(self) -> bool:
        """Whether it has no what-if besides the precision."""
        return self._replace(precision=self.traced.precision, tf32=False) == self.traced

    @property
    def what_ifs(self) -> dict[str, Any]:
        names = ["precision", "tf32", "compile", "attention", "quantize", "fp8"]
        if self.stage == "train":
            names += ["accumulation", "checkpointing", "optimizer"]
        return {name: getattr(self, name) for name in names}


def _llama(hidden: int, layers: int, heads: int, kv_heads: int, mlp: int, **more: Any) -> Any:
    sizes = {"hidden_size": hidden, "num_hidden_layers": layers, "intermediate_size": mlp}
    return {**sizes, "num_attention_heads": heads, "num_key_value_heads": kv_heads, **more}


def _bert(hidden: int, layers: int, **more: Any) -> Any:
    sizes = {"hidden_size": hidden, "num_hidden_layers": layers, "intermediate_size": 4 * hidden}
    return {**sizes, "num_attention_heads": hidden // 64, **more}


# The class in transformers, and how its config differs from the default.
LANGUAGE_MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "bert_small": ("BertForMaskedLM", _bert(512, 4)),
    "bert_large": ("BertForMaskedLM", _bert(1024, 24)),
    "roberta": ("RobertaForMaskedLM", _bert(768, 12, max_position_embeddings=514)),
    "roberta_eager": (
        "RobertaForMaskedLM",
        _bert(768, 12, max_position_embeddings=514, attn_implementation="eager"),
    ),
    "reformer": ("ReformerForMaskedLM", {"num_buckets": 128}),
    "t5_small": ("T5ForConditionalGeneration", {"decoder_start_token_id": 0}),
    "gpt2": ("GPT2LMHeadModel", {"vocab_size": 50304}),
    "gpt2_odd_vocabulary": ("GPT2LMHeadModel", {}),
    "llama_toy": ("LlamaForCausalLM", _llama(64, 2, 2, 1, 128, vocab_size=1024)),
    "llama_20m": ("LlamaForCausalLM", _llama(256, 4, 4, 2, 768)),
    "llama_130m": ("LlamaForCausalLM", _llama(768, 12, 12, 4, 2048)),
    "llama_1b": ("LlamaForCausalLM", _llama(2048, 22, 32, 4, 5632)),
    "llama_8b_4_layers": ("LlamaForCausalLM", _llama(4096, 4, 32, 8, 14336)),
    "mixtral_small": ("MixtralForCausalLM", _llama(1024, 4, 16, 4, 3584)),
}


class _LSTM(nn.Module):
    def __init__(self, width: int = 1024, vocabulary: int = 8192) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.lstm = nn.LSTM(width, width, num_layers=2, batch_first=True)
        self.head = nn.Linear(width, vocabulary)

    def forward(self, tokens: Tensor) -> Any:
        return self.head(self.lstm(self.embedding(tokens))[0])


def _network(job: Job) -> Any:
    library, _, name = job.model.partition("/")
    if library == "timm":
        import timm

        return timm.create_model(name)
    if library == "torchvision":
        from torchvision.models import get_model

        return get_model(name)
    if job.model == "lstm":
        return _LSTM()
    import transformers

    class_name, config = LANGUAGE_MODELS[job.model]
    kind = getattr(transformers, class_name)
    return kind(kind.config_class(**config, use_cache=False))


class Learner(pl.LightningModule):
    """The job's network and loss, without the what-ifs."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job, self.net = job, _network(job)
        if job.precision == "bf16-true":
            self.net.to(torch.bfloat16)
        if job.channels_last:
            self.net.to(memory_format=torch.channels_last)

    def add_adapters(self) -> "Learner":
        """As peft adds them by default: in fp32, whatever the frozen weights are."""
        if self.job.lora_rank:
            from peft import LoraConfig, get_peft_model

            config = LoraConfig(r=self.job.lora_rank, target_modules="all-linear")
            self.net = get_peft_model(self.net, config)
        return self

    def on_train_batch_start(self, *_: Any) -> None:
        self.zero_grad()  # before forward, as the real loop does and Lightning does not

    def forward(self, batch: tuple[Tensor, Tensor]) -> Any:
        return self.net(batch[0])

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Any:
        inputs, targets = batch
        if self.job.model in LANGUAGE_MODELS:
            return self.net(input_ids=inputs, labels=targets).loss
        return functional.cross_entropy(self.net(inputs).flatten(0, -2), targets.flatten())

    def configure_optimizers(self) -> Any:
        weights = [weight for weight in self.parameters() if weight.requires_grad]
        if self.job.optimizer == "8bit":
            from bitsandbytes.optim import AdamW8bit

            return AdamW8bit(weights, lr=1e-5)
        kind = partial(torch.optim.SGD, momentum=0.9) if self.job.sees_images else torch.optim.AdamW
        how = {"loop": {"foreach": False}, "foreach": {}, "fused": {"fused": True}}
        return kind(weights, lr=1e-5, **how[self.job.optimizer])


def make_batch(job: Job) -> tuple[Tensor, Tensor]:
    if not job.sees_images:
        shape = (job.batch_size, job.size)
        return torch.randint(5, _VOCABULARY_IN_USE, shape), torch.randint(_VOCABULARY_IN_USE, shape)
    images = torch.randn(job.batch_size, 3, job.size, job.size)
    if job.channels_last:
        images = images.contiguous(memory_format=torch.channels_last)
    return images, torch.randint(1000, (job.batch_size,))


@contextmanager
def switches(job: Job) -> Iterator[None]:
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    before = matmul.allow_tf32, cudnn.allow_tf32, cudnn.benchmark
    matmul.allow_tf32, cudnn.allow_tf32, cudnn.benchmark = job.tf32, job.tf32, job.tuned
    try:
        yield
    finally:
        matmul.allow_tf32, cudnn.allow_tf32, cudnn.benchmark = before


def dry_trace(job: Job) -> Trace:
    job = job.traced
    with switches(job):
        return dry_run(lambda: Learner(job).add_adapters(), partial(make_batch, job), job.stage)


def predict_job(job: Job, trace: Trace, device: Device | str, **what_ifs: Any) -> Prediction:
    """`trace` is `dry_trace(job)`, or that of the same job at another batch size."""
    if job.by_block:
        found = (re.match(r".*?\.\d+(?=\.)", weight.name) for weight in trace.parameters)
        blocks = tuple(dict.fromkeys(match[0] for match in found if match))
        trace = replace(trace, facts=replace(trace.facts, compiled_modules=blocks))
    return predict(trace, device, batch_size=job.batch_size, **job.what_ifs, **what_ifs)
