"""A trace in which every field of every record differs from its default."""

import math

from optracker.trace import (
    Call,
    Kernel,
    Listing,
    Operation,
    Optimizer,
    Parameter,
    Range,
    RunFacts,
    Step,
    Storage,
    TensorSpec,
    Trace,
    Wait,
)
from optracker.trace.growth import Growth

ODD_TEXT = '</script> "=1+1" \\ \x00\n\x1b[31m 模型 🙂 \udc80'


def full_trace():
    x = TensorSpec((64, 32), "float32", (32, 1), "cuda")
    weight = TensorSpec((32, 16), "float32", (1, 32), "cuda")
    sparse = TensorSpec((64, 16), "float32", None, "cuda", True)
    mm = Call("aten::mm", (x, weight))
    scalars = (math.inf, -math.inf, math.nan, 1, 1.0, True, None, ODD_TEXT, (1, (x,)), (), sparse)
    kernel = Kernel("sgemm", "kernel", 7, 12.5, 30.0, 9.0, (4, 1, 1), (128, 1, 1), 32, 1024)
    forward = Operation(
        Call("aten::matmul", (x, weight), (mm,)),
        5,
        "forward",
        module="head",
        source="model.py:12",
        thread=1,
        start_us=1.0,
        end_us=11.0,
        run_time_ms=0.03,
        recomputed=True,
        autocast="bfloat16",
        user_range=ODD_TEXT,
        reads=(None, 0),
        writes=(1,),
        child_spans_us=(2.0, 10.0),
        kernels=(kernel,),
        missing_kernels=1,
        metrics={"flops": 65536},
    )
    backward = Operation(Call("MmBackward0", (), (mm,)), 5, "backward", forward=0)
    step = Step(
        5,
        (forward, backward, Operation(Call("custom::odd", scalars), 5, "other")),
        (
            Storage(2048, "parameter", "float32", parameter=0, device="cuda"),
            Storage(4096, "activation", "float32", 3.0, 40.0, producer=0, device="cuda", growth=0),
        ),
        duration_ms=0.05,
        ranges=(Range(ODD_TEXT, 1, 0.0, 20.0),),
        waits=(Wait(20.0, 43.0, 7),),
        orphan_kernels=(Kernel("Memset", "memset", 7, -3.0, 1.0),),
    )
    facts = RunFacts(
        growth=(Growth(4096, "window", 10, source="train.py:3", holder="self.outputs"),),
        origin="imported",
        hardware="cuda",
        gpu="NVIDIA L4",
        model=ODD_TEXT,
        torch_version="2.6.0",
        precision="bf16-mixed",
        matmul_tf32=False,
        cudnn_tf32=True,
        cudnn_benchmark=True,
        attention_backends=("flash", "math"),
        optimizers=(Optimizer("torch.optim.sgd.SGD", foreach=True, fused=False),),
        batch_size=64,
        accumulation=1,
        world_size=2,
        nodes=1,
        strategy="ddp",
        planned_steps=1000,
        steps_follow_epochs=True,
        plain_step_ms=0.045,
        data_wait_ms=0.001,
    )
    return Trace(
        (step,),
        facts,
        (Parameter("head.weight", "head", (16, 32), "float32", True),),
        {"": "Model", "head": "Linear", ODD_TEXT: ODD_TEXT},
        Listing(("flops",), 0.01, ("aten::copy_",), ("encoder.*",)),
        (ODD_TEXT,),
    )
