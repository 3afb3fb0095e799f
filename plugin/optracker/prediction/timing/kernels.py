"""The time of one kernel on one GPU."""

from functools import lru_cache
from typing import NamedTuple

from optracker.costs import Work
from optracker.costs.work import Attention, Convolution, Matmul, Rows
from optracker.prediction.timing import factors, products
from optracker.prediction.timing.coefficients import Coefficients, values_on
from optracker.prediction.timing.terms import Resource, Target, Term, combine, scaled
from optracker.trace import dtype_bytes

_LAUNCH_FLOOR_MS = 0.002
_ROWS_IN_FLIGHT = 1024
_ROWS_FOR_ONE_BLOCK = 65536
_ROW_IN_REGISTERS = 1024

# Pageable memory is first copied to pinned memory by one core.
_PAGEABLE_BYTES_PER_MS = 7.5e6
TRANSFERS = ("transfer", "transfer_pageable")


class KernelTime(NamedTuple):
    ms: float
    compute_bound: bool


@lru_cache(maxsize=65536)
def time_kernel(work: Work, target: Target, coefficients: Coefficients) -> KernelTime:
    values = values_on(coefficients, target)
    totals = [0.0] * len(Resource)
    for resource, ms, own in kernel_terms(work, target):
        totals[resource] += ms * values[own]
    _, math, power, memory, issue = totals
    return KernelTime(combine(*totals), work.is_product and max(math, power, issue) > memory)


def kernel_terms(work: Work, target: Target) -> list[Term]:
    floor = Term(Resource.FIXED, _LAUNCH_FLOOR_MS * work.launches, (factors.LAUNCH_FLOOR,))
    shape = work.shape
    if isinstance(shape, Matmul):
        return [floor, *products.matmul_terms(work, shape, target)]
    if isinstance(shape, Attention):
        return [floor, *products.attention_terms(work, shape, target)]
    if isinstance(shape, Convolution):
        model = products.depthwise_terms if work.kind == "depthwise" else products.convolution_terms
        return [floor, *model(work, shape, target)]
    if work.kind in TRANSFERS:
        return [floor, _transfer_term(work, target)]
    return [floor, *_streaming_terms(work, target)]


def _transfer_term(work: Work, target: Target) -> Term:
    bytes_per_ms = target.traits.pinned_gb_per_s * 1e6
    if work.kind == "transfer_pageable":
        bytes_per_ms = _PAGEABLE_BYTES_PER_MS
    return Term(Resource.FIXED, work.moved_bytes / bytes_per_ms, ())


def _kernel_of(work: Work, target: Target) -> str:
    """Torch has more than one kernel for some kinds of work."""
    kind = work.kind
    if kind == "downcast" and "era" in target.owners:
        return "cast"
    if kind.startswith("batch_norm") and "eval" not in kind and work.dtype == "bfloat16":
        return f"native_{kind}"  # cuDNN's takes no bf16
    is_long = isinstance(work.shape, Rows) and work.shape.length > _ROW_IN_REGISTERS
    return f"long_{kind}" if is_long and kind.startswith("softmax") else kind


def _streaming_terms(work: Work, target: Target) -> list[Term]:
    kind = _kernel_of(work, target)
    passes, cycles, issue, whole, by_rows, per_row, alone = factors.STREAMING[kind]
    # The cache sees one launch's bytes: a time step of an RNN, or a whole list of tensors.
    is_shared = kind == "foreach" and 0 < work.launches < 1
    per_launch = work.launches if is_shared or (kind == "rnn_cell" and work.launches > 1) else 1
    memory = target.memory(passes * work.moved_bytes / per_launch)
    terms = [*scaled([memory], per_launch), target.issue(cycles * work.elements, *issue)]
    if isinstance(work.shape, Rows):
        rows, length = work.shape
        # A block has a fixed cost, and one block alone must get through the whole of its row, with
        # too few threads to keep its SM busy. Inductor splits long rows and joins short ones.
        if by_rows:
            terms.append(target.issue((40 if "softmax" in kind else 200) * rows, *per_row))
            alone_ms = cycles * length * (1 if "softmax" in kind else 2) / target.cycles_per_ms
            terms.append(Term(Resource.ISSUE, alone_ms, alone))
        # A row too long for registers is read again, from the cache if the rows in flight fit it.
        is_long = kind == "fused_reduction" and length > _ROW_IN_REGISTERS
        if is_long or kind.startswith(("layer_norm", "long")):
            fill = (
                _ROWS_IN_FLIGHT * length * dtype_bytes(work.dtype) / (target.device.l2_mib * 2**20)
            )
            terms += scaled([target.memory(0.6 * work.moved_bytes)], fill / (1 + fill))
        # For the weights' gradient, one block walks down all rows of its 32 columns.
        if kind == "layer_norm_backward" and rows <= _ROWS_FOR_ONE_BLOCK:
            walk_ms = 6 * rows / target.cycles_per_ms
            terms.append(Term(Resource.FIXED, walk_ms, ()))
    return scaled(terms, 1, *whole, *target.heat)
