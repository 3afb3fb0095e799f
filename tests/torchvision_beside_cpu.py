"""A pytest plugin that lets torchvision's build for CUDA be imported beside torch's for the CPU.

Its compiled operators do not load there, and the import then fails for want of two of them. The
models that we test call neither, so declaring them is enough.
"""

import torch

try:
    import torchvision  # noqa: F401
except RuntimeError:
    for name in ("nms", "qnms"):
        torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")
