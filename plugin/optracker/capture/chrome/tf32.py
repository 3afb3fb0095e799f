"""Whether a profile's fp32 products ran on tensor cores, wherever they are nested."""

import re
from functools import lru_cache

from optracker.capture.chrome.context import Frame, enclosing
from optracker.capture.chrome.reader import Profile
from optracker.trace import tensors_in

_MATMUL = re.compile(r"aten::(linear|matmul|_addmm_activation|(add|badd|addb|b)?mm_?)$")
_CUDNN = re.compile(r"aten::(\w*conv(olution|\dd|_transpose)|_cudnn_rnn)")
_TF32_KERNEL = re.compile(r"[tx]f32|s1688(gemm|fprop|dgrad|wgrad)(?!_b?fp?16)", re.IGNORECASE)
_CUDNN_KERNEL = re.compile(r"cudnn|conv|fprop|dgrad|wgrad", re.IGNORECASE)


def used_tf32(profile: Profile, *, has_tf32: bool) -> tuple[bool | None, bool | None]:
    """The settings for matmuls and for cuDNN, where the kernels tell. Calls must be sorted."""
    products = []
    for event in profile.events if profile.device_events else ():
        if library := _library(event.name):
            dtype = next((tensor.dtype for tensor in tensors_in(event.inputs[:1])), None)
            products.append(Frame(event.start_ns, event.end_ns, event.thread, library, dtype))
    launchers = {
        call.correlation: stack[-1][3:] for call, stack in enclosing(profile.calls, products)
    }
    kernels = (event for event in profile.device_events if event.kind == "kernel")
    used: dict[str, bool] = {}
    for name, launcher in {(event.name, launchers.get(event.correlation)) for event in kernels}:
        # A CUDA graph's kernels and a custom operator's have only their names.
        library, dtype = launcher or ("cudnn" if _CUDNN_KERNEL.search(name) else "matmul", None)
        if _TF32_KERNEL.search(name) and dtype in (None, "float32"):
            used[library] = True
        elif has_tf32 and dtype == "float32" and "elementwise" not in name:  # not autocast's cast
            used.setdefault(library, False)
    return used.get("matmul"), used.get("cudnn")


@lru_cache(maxsize=4096)
def _library(operator: str) -> str | None:
    return "matmul" if _MATMUL.match(operator) else "cudnn" if _CUDNN.match(operator) else None
