"""A dry run's job finds a GPU: its device, its autocast, its kernels and its process group."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from dry_scripts import calls, traced
from optracker import predict
from optracker.costs import autocast, count

SETUP = """
    model = nn.Linear(256, 256).cuda()
    optimizer = torch.optim.SGD(model.parameters())
"""
LOOP = """
    while True:
        y = model(torch.randn(1024, 256, device="cuda"))
        {}
        y.sum().backward()
        optimizer.step()
"""
TRAIN = SETUP + LOOP.format("")


@pytest.mark.parametrize(
    ("expression", "device"),
    [
        ("host", "cpu"),
        ("host.cuda()", "cuda:0"),
        ("host.to('cuda', torch.half)[0] + 1", "cuda:0"),
        ("host.to(gpu)", "cuda:0"),
        ("host.type_as(gpu)", "cuda:0"),
        ("host.type(torch.cuda.FloatTensor)", "cuda:0"),
        ("host.type(gpu.type())", "cuda:0"),
        ("gpu.type(torch.FloatTensor)", "cpu"),
        ("gpu.cpu() * 2", "cpu"),
        ("gpu.to(host.device)", "cpu"),
        ("gpu * host[0]", "cuda:0"),
        ("gpu.new_zeros(3)", "cuda:0"),
        ("gpu.new_tensor([1.0])", "cuda:0"),
        ("torch.zeros_like(gpu, device='cpu')", "cpu"),
        ("torch.arange(3, device=gpu.device)", "cuda:0"),
        ("torch.randint(5, (3,), device=0)", "cuda:0"),
        ("torch.jit.trace(lambda x: x.to(torch.device(0)), host)(host)", "cuda:0"),
        ("torch.as_tensor([1, 2], device='cuda')", "cuda:0"),
        ("torch.cuda.LongTensor([1])", "cuda:0"),
        ("torch.autograd.grad(host.requires_grad_().cuda().sum(), host)[0]", "cpu"),
        ("pack(gpu.view(3, 1), [3]).batch_sizes", "cpu"),
        ("nn.LazyLinear(2).cuda()(gpu)", "cuda:0"),
    ],
)
def test_a_tensor_says_where_it_is(expression, device, capsys):
    traced(
        f"""
        from torch.nn.utils.rnn import pack_padded_sequence as pack
        host, gpu = torch.ones(3), torch.ones(3, device="cuda")
        x = {expression}
        print(x.device, x.is_cuda, x.is_cpu)
        """,
        TRAIN,
    )

    assert capsys.readouterr().out == f"{device} {device != 'cpu'} {device == 'cpu'}\n"


def test_small_tensors_keep_their_values_on_the_gpu(capsys):
    traced(
        """
        with torch.device("cuda"):
            table = torch.tensor([[1, 2], [3, 4]])
        table[0] += torch.arange(2).cuda()
        print(table.is_cuda, table.t().tolist(), table.cpu().numpy().sum(), range(9)[table[1, 1]])
        """,
        TRAIN,
    )

    assert capsys.readouterr().out == "True [[1, 3], [3, 4]] 11 4\n"


@pytest.mark.parametrize(
    ("line", "syncs", "copied_bytes"),
    [
        ("y.detach().cpu()", 1, 2**20),
        ("y = y * torch.tensor(0.5, device='cuda')", 1, 4),
        ("y = y + torch.ones(256).cuda()", 1, 1024),
        ("y = y + torch.ones(256).to('cuda', non_blocking=True)", 0, 1024),
        ("torch.cuda.synchronize()", 1, 0),
        ("y = y * torch.rand(8).sum().item()", 0, 0),
    ],
)
def test_copies_and_their_syncs(line, syncs, copied_bytes):
    trace = traced(SETUP, LOOP.format(line))

    works = [work for op in trace.operations for work in count(op.call)]
    assert sum(work.moved_bytes for work in works if work.kind == "transfer") == copied_bytes
    assert sum(predict(trace, "T4").syncs.values()) == syncs


def test_work_on_the_host_takes_none_of_the_gpus_time_or_memory_and_is_named():
    plain, hosted = (
        traced(SETUP, LOOP.format(line)) for line in ("", "kept = torch.randn(2**28).sin()")
    )

    a, b = predict(plain, "T4"), predict(hosted, "T4")
    assert (a.device_time_ms, a.peak_memory_bytes) == (b.device_time_ms, b.peak_memory_bytes)
    assert "on the host is left out" in hosted.notes[0]


def test_the_autocast_lists_hold_every_operator_that_cuda_casts():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    names = (name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::"))
    cast = {name.partition(".")[0] for name in names if has_kernel(name, "AutocastCUDA")}

    listed = autocast.IN_HALF | autocast.IN_FP32 | autocast.IN_WIDEST
    assert cast - listed == {"aten::binary_cross_entropy"}


CASTS = [
    "F.linear(full, full)",
    "F.conv1d(full.unsqueeze(0), half.unsqueeze(-1))",
    "torch.einsum('ij,jk', full, half)",
    "half.softmax(0)",
    "half.softmax(0, dtype=torch.float16)",
    "half.sum()",
    "half.exp()",
    "half**2",
    "half.relu()",
    "F.layer_norm(half, (8,))",
    "F.gelu(half)",
    "F.mse_loss(half, half)",
    "torch.addcmul(half, half, full)",
    "torch.addcmul(half, half, half)",
    "torch.linalg.vector_norm(half)",
    "full.double() @ full.double()",
]


@pytest.mark.skipif(not hasattr(torch._C, "_ensureCUDADeviceGuardSet"), reason="needs fake CUDA")
def test_autocast_gives_the_dtypes_of_torchs_own_cuda_kernels(capsys):
    """The answers come from torch's autocast on its fake `cuda` tensors, in another process."""
    lines = f"""
import torch
from torch.nn import functional as F
def dtypes():
    full = torch.ones(8, 8, device="cuda")
    half = torch.ones(8, 8, device="cuda", dtype=torch.float16)
    torch.set_autocast_enabled("cuda", True)
    print([str(each.dtype) for each in ({", ".join(CASTS)})])
    torch.set_autocast_enabled("cuda", False)
"""
    oracle = f"{lines}\nwith torch._subclasses.FakeTensorMode():\n    dtypes()"
    expected = subprocess.check_output([sys.executable, "-c", oracle], text=True)

    traced(lines, "dtypes()\n", TRAIN)

    assert capsys.readouterr().out == expected
    assert expected.count("float32") == 8


def test_autocast_can_be_turned_off_and_casts_a_weight_once():
    trace = traced(
        SETUP,
        """
        while True:
            with torch.autocast("cuda", torch.bfloat16):
                y = model(model(torch.randn(4096, 256, device="cuda")))
                with torch.autocast("cuda", enabled=False):
                    y = model(y.float())
            y.sum().backward()
            optimizer.step()
        """,
    )

    linears = calls(trace, "aten::linear")
    assert [op.autocast for op in linears] == ["bfloat16", "bfloat16", None]
    assert [sum(c.name == "aten::to" for c in op.children) for op in linears] == [3, 0, 0]
    assert set(predict(trace, "H100").fp32_ms) == {"aten::linear", "AddmmBackward0"}


def test_a_python_function_keeps_the_dtypes_that_it_chose():
    trace = traced(
        SETUP,
        """
        class InFp32(torch.autograd.Function):
            @staticmethod
            @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
            def forward(ctx, x):
                return x @ x.t()
            @staticmethod
            def backward(ctx, grad):
                return (grad.bfloat16() @ grad[:, :256].bfloat16())

        while True:
            with torch.autocast("cuda", torch.bfloat16):
                InFp32.apply(model(torch.randn(1024, 256, device="cuda"))).sum().backward()
            optimizer.step()
        """,
    )

    assert set(predict(trace, "H100").fp32_ms) == {"InFp32"}


TRITON = """
    import triton, triton.language as tl

    @triton.jit
    def fetch(pointer, at):
        return tl.load(pointer + at)

    @triton.autotune([triton.Config({{"BLOCK": 64}})], key=[])
    @triton.jit
    def kernel(source, order, target, BLOCK: tl.constexpr):
        at = tl.load(order + tl.arange(0, BLOCK))
        place = target + at
        tl.store(place, {})
"""


@pytest.mark.parametrize("has_products", [False, True])
def test_a_triton_kernel_moves_its_tensors_and_is_unmodelled_if_it_multiplies(has_products):
    value = "tl.dot(fetch(source, at), at)" if has_products else "fetch(source, at)"
    launch = "kernel[(triton.cdiv(9, 2),)](y, torch.arange(64).cuda(), target=y.new_empty(512))"
    was_installed = importlib.util.find_spec("triton") is not None

    trace = traced(TRITON.format(value), SETUP, LOOP.format(launch))

    (op,) = calls(trace, "optracker::triton_kernel")
    assert [[t.shape for t in tensors] for tensors in op.inputs[:2]] == [
        [(1024, 256), (64,)],
        [(512,)],
    ]
    step = predict(trace, "H100")
    (predicted,) = (each for each in step.operations if each.name == op.name)
    assert predicted.moved_bytes == 4 * 1024 * 256 + 8 * 64 + 4 * 512
    assert (op.name in step.unmodelled_ms) == has_products
    assert (importlib.util.find_spec("triton") is not None) == was_installed


def attention_flops(trace):
    step = predict(trace, "A100")
    return sum(op.flops for op in step.operations if op.name == "optracker::flash_attention")


@pytest.mark.parametrize(
    ("call", "scores"),
    [
        ("flash_attn_func(x[None], x[None], x[None])", 1024**2),
        ("flash_attn_func(x[None], x[None], x[None], causal=True)", 1024**2 / 2),
        (
            "flash_attn_qkvpacked_func(torch.stack([x] * 3, 1)[None], 0, None, True, (63, 0))",
            sum(min(row + 1, 64) for row in range(1024)),
        ),
        (
            "flash_attn_varlen_func(x, x, x, ends, ends, 768, 768, causal=True)",
            (128**2 + 128**2 + 768**2) / 2,
        ),
    ],
)
def test_flash_attention_costs_its_documents_and_its_window(call, scores):
    setup = "import flash_attn\nends = torch.tensor([0, 128, 256, 1024], device='cuda').int()\n"
    line = f"x = y.half().view(1024, 4, 64); y = flash_attn.{call}"

    trace = traced(setup, SETUP, LOOP.format(line))

    assert attention_flops(trace) == pytest.approx(4 * scores * 64 * 4, rel=0.01)


def test_transformers_packed_documents_cost_what_they_do_apart():
    pytest.importorskip("accelerate")
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2}
    Path("llama").mkdir()
    Path("llama/config.json").write_text(
        json.dumps({"model_type": "llama", "num_hidden_layers": 1, "vocab_size": 99} | sizes)
    )

    trace = traced(
        """
        import transformers as T
        model = T.AutoModelForCausalLM.from_pretrained(
            "llama", dtype=torch.bfloat16, attn_implementation="flash_attention_2", use_cache=False
        )
        data = [{"input_ids": [1] * 512}] * 512
        arguments = T.TrainingArguments("out", per_device_train_batch_size=64, bf16=True)
        T.Trainer(model, arguments, T.DataCollatorWithFlattening(), data).train()
        """
    )

    assert attention_flops(trace) == pytest.approx(64 * 4 * 512**2 / 2 * 128)


def test_a_fallback_for_a_missing_package_is_named():
    trace = traced(
        """
        try:
            from mamba_ssm import selective_scan_fn
        except ImportError:
            selective_scan_fn = torch.cumsum
        """,
        SETUP,
        LOOP.format("y = selective_scan_fn(y, 0)"),
    )

    assert trace.facts.unmodelled_settings == (
        "the kernels of mamba_ssm (not installed, so train.py fell back)",
    )


def test_torchs_own_groups_meshes_and_collectives_work(capsys):
    excepthook = sys.excepthook

    trace = traced(
        """
        import torch.distributed as dist, torch.distributed._functional_collectives as functional
        from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
        from torch.distributed.fsdp import FSDPModule, fully_shard
        dist.init_process_group("nccl")
        mesh = init_device_mesh("cuda", (2, 4), mesh_dim_names=("replicate", "shard"))
        counts = [torch.zeros(1, device="cuda") for _ in range(4)]
        dist.all_gather(counts, torch.tensor([3.0], device="cuda"), mesh.get_group("shard"))
        print(torch.cat(counts).tolist(), dist.new_group([0, 1]).size(), type(mesh) is DeviceMesh)
        """,
        SETUP,
        """
        assert isinstance(fully_shard(model, mesh=mesh), FSDPModule)
        model.set_modules_to_forward_prefetch([])
        """,
        LOOP.format("y = y @ functional.all_gather_tensor(y.detach(), 0, dist.group.WORLD).t()"),
        overrides=["optracker.gpus=8"],
    )

    assert capsys.readouterr().out == "[3.0, 3.0, 3.0, 3.0] 2 True\n"
    assert calls(trace, "aten::matmul")[0].inputs[1].shape == (256, 8 * 1024)
    assert trace.facts.strategy == "hsdp"
    assert not torch.distributed.is_initialized()
    assert sys.excepthook is excepthook


def test_lightning_gathers_from_every_rank():
    trace = traced(
        """
        import lightning as L

        class Contrastive(L.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = nn.Linear(8, 8)
            def training_step(self, x):
                assert x.is_cuda and self.device.type == "cuda"
                y = self.net(x)
                return (y @ self.all_gather(y, sync_grads=True).flatten(0, 1).t()).sum()
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters())

        L.Trainer(devices=4).fit(Contrastive(), DataLoader(torch.ones(640, 8), 16))
        """
    )

    assert calls(trace, "aten::matmul")[0].inputs[1].shape == (8, 4 * 16)


def test_clipping_takes_all_gradients_at_once_as_it_does_for_real_tensors():
    clips = "y.sum().backward(); nn.utils.clip_grad_norm_(model.parameters(), 1.0)"
    trace = traced(TRAIN.replace("y.sum().backward()", clips))
    assert len(calls(trace, "aten::_foreach_norm")) == len(calls(trace, "aten::_foreach_mul_")) == 1
