"""The memory of LoRA under FSDP, against the storages of torch's own on a fake process group."""

from dataclasses import replace
from functools import cache

import pytest
import torch
from torch import distributed, nn
from torch.distributed import fsdp
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.flop_counter import FlopCounterMode

from frameworks import StorageCounter
from optracker import OperationTracker, predict
from optracker.prediction.simulate.memory import WORKSPACE_BYTES

GPUS, WIDTH, WORDS = 8, 128, 3072
BLOCKS = tuple(f"blocks.{n}" for n in range(5))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = (WIDTH, 8 * WIDTH), (8 * WIDTH, WIDTH), (WIDTH, 2), (2, WIDTH)
        self.up, self.down, self.lora_a, self.lora_b = (nn.Linear(*s, bias=False) for s in sizes)

    def forward(self, x):
        x = x + self.lora_b(self.lora_a(x))
        return x + self.down(self.up(x).relu())


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS, bias=False)
        self.blocks = nn.Sequential(*(Block() for _ in BLOCKS))
        for name, weight in self.named_parameters():
            weight.requires_grad_("lora" in name)

    def forward(self, tokens):
        return nn.functional.cross_entropy(self.head(self.blocks(self.embedding(tokens))), tokens)


def training(model):
    """A function that runs a step. The first has run."""
    optimizer = torch.optim.AdamW([w for w in model.parameters() if w.requires_grad], fused=True)

    def step():
        model(torch.zeros(8, dtype=torch.long)).backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    return step


@cache
def plain():
    step, tracker = training(model := Adapted()), OperationTracker(model)
    with tracker.track():
        step()
    return tracker.get_tracked_trace()


def predicted(version, units):
    facts = replace(plain().facts, fsdp_version=version, sharded_modules=units)
    return predict(replace(plain(), facts=facts), "H100", gpus=GPUS, strategy="fsdp")


def sharded(version, units):
    model = Adapted()
    if version == 1:
        options = {"auto_wrap_policy": ModuleWrapPolicy({Block}), "use_orig_params": True}
        return fsdp.FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options)
    for name in (*units, ""):
        fsdp.fully_shard(model.get_submodule(name))
    return model


@pytest.fixture(autouse=True)
def fake_group():
    plain()
    distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=GPUS)
    yield
    distributed.destroy_process_group()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("version", "units"), [(1, BLOCKS), (2, BLOCKS), (2, (*BLOCKS, "embedding", "head"))]
)
def test_the_peak_is_that_of_torchs_own(version, units):
    with StorageCounter() as counter:
        step = training(sharded(version, units))
        counter.peak_bytes = 0
        step()

    tensor_bytes = predicted(version, units).memory.allocated_bytes - WORKSPACE_BYTES
    assert tensor_bytes == pytest.approx(counter.peak_bytes, rel=0.03)


@pytest.mark.filterwarnings("ignore")
def test_fsdp1_differentiates_frozen_weights_unless_the_adapters_are_units():
    step = training(sharded(1, BLOCKS))
    with FlopCounterMode(display=False) as counter:
        step()
    adapters = tuple(f"{block}.lora_{side}" for block in BLOCKS for side in "ab")

    mixed, apart = predicted(1, BLOCKS), predicted(1, BLOCKS + adapters)

    assert mixed.model_flops == pytest.approx(counter.get_total_flops(), rel=0.01)
    assert apart.model_flops == predicted(2, BLOCKS).model_flops < 0.8 * mixed.model_flops
    assert ["frozen weights" in " ".join(each.notes) for each in (mixed, apart)] == [True, False]
