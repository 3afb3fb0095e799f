"""What a line of a model's Python costs this host. No GPU is needed.

PYTHONPATH=benchmarks python -m timings.python_lines

Each tiny model runs as written, and as a TorchScript trace with the same operators and no Python.
The difference is regressed on its operators and its lines. A cloud Xeon took 0.7 us a line.
"""

import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel

from optracker import OperationTracker

_SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "vocab_size": 16}


class _Encoder(nn.Module):
    def __init__(self, kind: str, has_adapters: bool = False) -> None:
        super().__init__()
        config = AutoConfig.for_model(kind, num_hidden_layers=6, use_cache=False, **_SIZES)
        self.net = AutoModel.from_config(config)
        if has_adapters:
            self.net = get_peft_model(self.net, LoraConfig(r=2, target_modules="all-linear"))

    def forward(self, tokens: Tensor) -> Any:
        return self.net(input_ids=tokens)[0]


def _models() -> Iterator[tuple[nn.Module, Tensor]]:
    layers = (layer for _ in range(50) for layer in (nn.Linear(8, 8), nn.ReLU()))
    yield nn.Sequential(*layers), torch.randn(2, 8)
    for model in (*map(_Encoder, ("llama", "bert", "gpt2")), _Encoder("llama", has_adapters=True)):
        yield model, torch.zeros(1, 2, dtype=torch.long)


def _time_us(run: Callable[[Tensor], object], inputs: Tensor) -> float:
    times_s = []
    for _ in range(150):
        start_s = time.perf_counter()
        run(inputs)
        times_s.append(time.perf_counter() - start_s)
    return float(np.quantile(times_s, 0.2)) * 1e6


def main() -> None:
    counts, extra_us = [], []
    for model, inputs in _models():
        with torch.jit.optimized_execution(False):
            scripted = torch.jit.trace(model.eval(), inputs, check_trace=False)
            extra_us.append(_time_us(model, inputs) - _time_us(scripted, inputs))
        tracker = OperationTracker(model)
        with tracker.track():
            model(inputs)
        operations = tracker.get_tracked_trace().records[0].operations
        counts.append((len(operations), sum(op.python_lines or 0 for op in operations)))
    operator_us, line_us = np.linalg.lstsq(np.array(counts), np.array(extra_us))[0]
    print(f"Python takes {operator_us:.1f} us for each operator, and {line_us:.2f} us a line.")


if __name__ == "__main__":
    main()
