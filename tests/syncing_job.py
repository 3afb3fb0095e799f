"""A trace whose script reads a value back after each layer."""

import os
from dataclasses import replace
from pathlib import Path

from optracker.trace import Call, Operation, TensorSpec
from report_traces import linear, made_trace

LINE = "seen.append(x.item())  # </pre><img src=x> ```"


def syncing_trace(layers=20):
    """Writes the script too, in the working folder."""
    script = Path("job", "train.py").absolute()
    script.parent.mkdir(exist_ok=True)
    script.write_text(f"for layer in layers:\n    x = layer(x)\n    {LINE}\n")
    os.utime(script, (1, 1))
    item = Operation(
        Call("aten::item", (TensorSpec((), "float32", device="cuda"),)), 0, "forward", ""
    )
    operations = []
    for number in range(layers):
        operations.append(linear(f"layers.{number}", 1024, 1024, 1024, source=f"{script}:2"))
        operations.append(replace(item, source=f"{script}:3"))
    return made_trace(operations, batch_size=8)
