"""Scaling a measured kernel that has no cost rule from one GPU to another, by its waves.

A GPU runs a grid in waves of as many blocks as fit on its SMs at once. A wave takes the time of its
traffic or its arithmetic, or, if it leaves most of the GPU empty, a number of clock cycles. The
idea is Habitat's (Yu et al., USENIX ATC 2021).
"""

import math

from optracker.costs.work import Matmul, Work, streaming
from optracker.devices import Device
from optracker.devices.builtin import traits_of
from optracker.prediction.anchor import names
from optracker.prediction.timing import coefficients
from optracker.prediction.timing.kernels import time_kernel
from optracker.prediction.timing.terms import target_of
from optracker.trace import Kernel

_FLOOR_US = 2.0  # starting and draining a kernel takes about as long everywhere
_REGISTERS_PER_SM = 65536
_BLOCKS_PER_SM = 32
_MEMORY_SHARE = 0.85  # of a full wave of a kernel that is no matrix product; judged

_WIDER = {"float8": "float16", "bfloat16": "float16"}
_SIDE = 8192


def scale_by_waves(kernel: Kernel, origin: Device, target: Device, dtype: str) -> float:
    """A kernel's time on `target` over that on `origin`. `dtype` is that of the step's products."""
    if origin == target or kernel.duration_us <= _FLOOR_US:
        return 1.0
    number_format = (
        (names.number_format(kernel.name) or dtype) if names.is_product(kernel) else None
    )
    full_speed = _reference_ms(target, number_format) / _reference_ms(origin, number_format)
    ratio = full_speed
    blocks = math.prod(kernel.grid or (0,))
    if blocks and kernel.block:
        slots, new_slots = (_wave_size(kernel, device) for device in (origin, target))
        waves = math.ceil(blocks / new_slots) / math.ceil(blocks / slots)
        if number_format is None:
            by_clock = origin.clock_mhz / target.clock_mhz
            by_traffic = full_speed * min(blocks, new_slots) / min(blocks, slots)
            share = _MEMORY_SHARE * min(blocks / min(slots, new_slots), 1)
            ratio = waves * by_traffic**share * by_clock ** (1 - share)
        else:  # blocks that share an SM share its arithmetic, so the busiest SM sets the time
            ratio *= _crowding(blocks, target) / _crowding(blocks, origin)
    return (_FLOOR_US + (kernel.duration_us - _FLOOR_US) * ratio) / kernel.duration_us


def _reference_ms(device: Device, number_format: str | None) -> float:
    """A large matmul or a large addition, which show what a GPU sustains better than its peaks."""
    if number_format is None:
        work = streaming("elementwise", 2**28, "float32", passes=3)
    else:
        while number_format not in device.peak_tflops:
            number_format = _WIDER.get(number_format, "float32")
        number_format = number_format.replace("float8", "float8_e4m3fn")
        work = Work("gemm", number_format, 2 * _SIDE**3, 0, shape=Matmul(1, _SIDE, _SIDE, _SIDE))
    return time_kernel(work, target_of(device, None), coefficients.current()).ms


def _wave_size(kernel: Kernel, device: Device) -> int:
    most_threads, shared_kib = traits_of(device).sm_limits
    threads = max(math.prod(kernel.block or ()), 1)
    per_sm = min(
        _BLOCKS_PER_SM,
        most_threads // threads,
        _REGISTERS_PER_SM // (threads * (kernel.registers or 1)),
        shared_kib * 1024 // (kernel.shared_memory_bytes or 1),
    )
    return max(per_sm, 1) * device.sm_count


def _crowding(blocks: int, device: Device) -> float:
    """The blocks on the busiest SM over those on an average one."""
    return math.ceil(blocks / device.sm_count) * device.sm_count / blocks
