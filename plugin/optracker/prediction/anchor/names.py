"""What a kernel does, by its own name and launch, where no operator says."""

import re
from functools import lru_cache

from optracker.trace import Kernel
from optracker.trace.kernel_names import names_collective

_PRODUCT = re.compile(
    r"gemm|matmul|nvjet|xmma|cijk_|^bmm_|marlin|fprop|dgrad|wgrad|scudnn|winograd|conv(?!ert)"
    r"|flash|fmha|sdpa|attn|attention|triton_(tem|mm|bmm)"
)
# These take the names of the products that they serve, or of those that they were fused around.
_HELPER = re.compile(
    r"triton_(poi|red|per|for)|elementwise|reduce_kernel|splitkreduce|_cache_|_scatter|finalize"
    r"|nchwtonhwc|nhwctonchw|transpose|convert_d|dot_do_o|depthwise|gemv|workspace|softmax"
)
_FORMATS = {
    "float8": re.compile(r"e4m3|e5m2|fp8|nvjet_q"),
    "float16": re.compile(r"f16|fp16|half|bfloat|nvjet_[th]|[hs]884|16816|_bbs_|_hhs_|flash"),
    "tf32": re.compile(r"tf32|s1688"),
    "float32": re.compile(r"sgemm|scudnn|ffma|simt"),
}
# Tiles of both operands in shared memory, and one of the result in registers.
_TILE_SHARED_BYTES, _TILE_REGISTERS = 32 * 1024, 96


def is_collective(kernel: Kernel) -> bool:
    return names_collective(kernel.name)


def is_product(kernel: Kernel) -> bool:
    by_name = _is_product(kernel.name) if kernel.kind == "kernel" else False
    if by_name is not None:
        return by_name
    holds_tiles = (kernel.shared_memory_bytes or 0) >= _TILE_SHARED_BYTES
    return holds_tiles and (kernel.registers or 0) >= _TILE_REGISTERS


@lru_cache(maxsize=4096)
def number_format(name: str) -> str | None:
    """A product's, if its name tells."""
    return next((dtype for dtype, words in _FORMATS.items() if words.search(name.lower())), None)


@lru_cache(maxsize=4096)
def _is_product(name: str) -> bool | None:
    name = name.lower()
    if _HELPER.search(name.partition("<")[0]):
        return False
    return True if _PRODUCT.search(name) else None
