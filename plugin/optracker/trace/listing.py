"""Chooses the listed operations and their figures. None of it changes a prediction."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import lru_cache

from optracker.trace.calls import Call
from optracker.trace.steps import Operation

METRICS = ("flops", "bytes", "intensity", "rates")

NO_WORK = frozenset(
    f"aten::{name}"
    for name in """
    alias as_strided as_strided_ broadcast_tensors broadcast_to chunk conj contiguous detach detach_
    diagonal dim empty empty_like empty_permuted empty_strided expand expand_as flatten imag
    is_coalesced is_complex is_floating_point is_pinned is_same_size lift_fresh mT movedim moveaxis
    narrow new_empty new_empty_strided numel numpy_T permute real record_stream reshape reshape_as
    resize_ resize_as_ resolve_conj resolve_neg result_type select set_ size slice split
    split_with_sizes squeeze squeeze_ stride swapaxes t t_ tensor_split to transpose transpose_
    type_as unbind unflatten unfold unsafe_chunk unsafe_split unsafe_split_with_sizes unsqueeze
    unsqueeze_ view view_as view_as_complex view_as_real _conj _has_compatible_shallow_copy_type
    _reshape_alias _unsafe_view _fused_sdp_choice _nnpack_available _use_cudnn_ctc_loss
    _debug_has_internal_overlap _has_same_storage_numel cudnn_is_acceptable
    """.split()  # noqa: SIM905
)
"""Operators that do no work of their own. A `reshape` that copies shows it in a nested call."""

_VIEW_NODES = frozenset(
    f"{name}Backward{overload}"
    for name in """
    Alias Expand Permute ReshapeAlias Squeeze T Transpose UnsafeView Unsqueeze View
    """.split()  # noqa: SIM905
    for overload in range(3)
)


def does_no_work(call: Call) -> bool:
    if call.name not in NO_WORK and call.name not in _VIEW_NODES:
        return False
    return all(map(does_no_work, call.children))


@lru_cache(maxsize=4096)
def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


@lru_cache(maxsize=4096)
def _is_inside(module: str, patterns: tuple[str, ...]) -> bool:
    parent = module.rpartition(".")[0]
    return _matches(module, patterns) or (bool(parent) and _is_inside(parent, patterns))


@dataclass(frozen=True, slots=True)
class Listing:
    """The blacklists hold glob patterns. A module's pattern covers its submodules."""

    metrics: tuple[str, ...] = METRICS
    metrics_threshold_ms: float = 0.0
    blacklist_ops: tuple[str, ...] = ()
    blacklist_modules: tuple[str, ...] = ()

    def hides(self, op: Operation) -> bool:
        if self.blacklist_ops and _matches(op.name, self.blacklist_ops):
            return True
        modules = self.blacklist_modules
        if modules and op.module is not None and _is_inside(op.module, modules):
            return True
        return not op.kernels and does_no_work(op.call)
