"""What CPU processes run in place of the parts of a job that need a GPU."""

import os
import sys
from contextlib import contextmanager
from importlib.util import find_spec
from multiprocessing import set_start_method
from types import ModuleType
from unittest.mock import patch

import accelerate
import torch
import transformers.trainer
from torch.distributed.nn.functional import all_reduce
from torch.distributed.tensor import experimental
from torch.nn import functional


def install():
    # Every order is then the same, so that any split of a step has the same samples.
    torch.randperm = lambda n, **_: torch.arange(n)
    torch.cuda.set_device = lambda _: None
    torch.Tensor.pin_memory = lambda self, *_, **__: self
    set_start_method("fork", force=True)  # as a fresh Python has it, for loaders
    torch.compiler.set_stance(force_backend="eager")  # Dynamo traces, and no kernel is built
    _without_nccl()
    _accelerate()
    _ring_attention()
    if not find_spec("liger_kernel"):
        _liger()
    if find_spec("deepspeed"):
        _deepspeed()


def _without_nccl():
    start = torch.distributed.init_process_group

    def start_on_cpus(backend=None, *args, **kwargs):
        start(backend and backend.removeprefix("cuda:nccl,cpu:"), *args, **kwargs)

    torch.distributed.init_process_group = start_on_cpus


def _accelerate():
    start = accelerate.PartialState.__init__

    def start_on_cpus(self, cpu=False, **kwargs):
        start(self, True, **kwargs)
        # accelerate's code for FSDP runs on a CPU, but is chosen only on a GPU.
        if os.environ.get("ACCELERATE_USE_FSDP") == "true" and self.distributed_type == "MULTI_CPU":
            self.distributed_type = accelerate.DistributedType.MULTI_GPU

    accelerate.PartialState.__init__ = start_on_cpus


def _ring_attention():
    """torch splits the batch as it does on GPUs. Attention then runs on the gathered keys."""
    split, attend = experimental.context_parallel, functional.scaled_dot_product_attention

    @contextmanager
    def context_parallel(mesh, *, buffers, buffer_seq_dims, **options):
        length = buffers[0].shape[buffer_seq_dims[0]]
        positions = torch.arange(length)

        def gathered(part):
            blank = part.new_zeros(*part.shape[:2], length, part.shape[3])
            return all_reduce(blank.index_copy(2, positions, part), group=mesh.get_group())

        def over_all_keys(query, key, value, attn_mask=None, is_causal=False, **kwargs):
            assert is_causal
            assert attn_mask is None
            is_earlier = torch.arange(length) <= positions[:, None]
            return attend(query, gathered(key), gathered(value), is_earlier, **kwargs)

        with (
            split(
                mesh,
                buffers=[*buffers, positions],
                buffer_seq_dims=[*buffer_seq_dims, 0],
                **options,
            ),
            patch.object(functional, "scaled_dot_product_attention", over_all_keys),
        ):
            yield

    experimental.context_parallel = context_parallel


def _liger():
    """Its kernels need Triton. All that is left is that the output layer's hooks do not run."""

    def apply(model, **_):
        assert type(model).__name__.endswith("ForCausalLM")
        model.lm_head._call_impl = model.lm_head.forward

    module = sys.modules["liger_kernel.transformers"] = ModuleType("liger_kernel.transformers")
    module._apply_liger_kernel_to_instance = apply
    transformers.integrations.liger.is_liger_kernel_available = lambda: True


def _deepspeed():
    """Both of these would be compiled."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

    class CPUAdam(torch.optim.AdamW):
        def __init__(self, weights, adamw_mode, **options):
            assert adamw_mode
            super().__init__(weights, **options)

        def grad_scale_supported(self):
            return False

    deepspeed.runtime.zero.utils.ZERO_SUPPORTED_OPTIMIZERS.append(CPUAdam)
    real = deepspeed.ops.adam.DeepSpeedCPUAdam
    for module in (each for name, each in sys.modules.items() if name.startswith("deepspeed")):
        if vars(module).get("DeepSpeedCPUAdam") is real:
            module.DeepSpeedCPUAdam = CPUAdam
