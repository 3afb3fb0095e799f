"""Memory on the page: its course over the step, and what holds it at the peak."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from typing import Any

from optracker.analysis.folding import Layer
from optracker.analysis.holders import peak_sentence
from optracker.analysis.labels import module_label
from optracker.prediction import Prediction
from optracker.prediction.memory import NOT_SPLIT, HeldTensor, Holder, Memory, Moment
from optracker.report import source_lines, text

_MOST_HOLDERS, _MOST_TENSORS = 12, 6
_NAME_CELLS = 160
_WEIGHTS, _GRADIENTS, _OPTIMIZER, _ACTIVATIONS, _OTHER, _NOT_SPLIT = range(6)

# Each role's title, and its place in `Memory.parts`.
_ROLES = {
    "parameter": ("Weights", _WEIGHTS),
    "buffer": ("Buffers", _WEIGHTS),
    "gradient": ("Gradients", _GRADIENTS),
    "optimizer_state": ("Optimizer state", _OPTIMIZER),
    "activation": ("Activations", _ACTIVATIONS),
    "input": ("Inputs", _ACTIVATIONS),
    "communication": ("Communication buffers", _OTHER),
    "kept": ("Kept from earlier steps", _OTHER),
    "workspace": ("Libraries' workspaces", _OTHER),
    "context": ("The driver's context", _OTHER),
    "nccl": ("NCCL", _OTHER),
    "cache": ("The allocator's cache", _OTHER),
    NOT_SPLIT: ("Not split", _NOT_SPLIT),
}


class Shared(dict[Hashable, int]):
    """Numbers the values that many rows or GPUs repeat, so that the page holds each once."""

    def __missing__(self, value: Hashable) -> int:
        self[value] = len(self)
        return self[value]


def peak_data(step: Prediction, shared: Shared) -> dict[str, Any] | None:
    if (memory := step.memory) is None:
        return None
    by_role = defaultdict(list)
    for holder in memory.holders:
        by_role[holder.role].append(holder)
    roles = [_role(role, holders, shared) for role, holders in by_role.items()]
    # What the driver and the allocator add differs between GPUs, and the tensors seldom do.
    floor_bytes = min((_parts(moment)[_OTHER] for moment in memory.course), default=0)
    return {
        "sentence": text.shortened(peak_sentence(step) or "", 2 * _NAME_CELLS),
        "roles": sorted(roles, key=lambda role: -role["bytes"]),
        "floorBytes": floor_bytes,
        "course": shared[tuple(_moment(each, floor_bytes, shared) for each in memory.course)],
    }


def layer_bytes(memory: Memory | None, layers: Mapping[str, Layer]) -> Counter[str]:
    """What each folded module and those below it hold at the peak, by its path."""
    sizes = Counter[str]()
    for module, size_bytes in memory.module_bytes.items() if memory else ():
        while module not in layers:  # It ran no operator.
            module = module.rpartition(".")[0]
        layer: Layer | None = layers[module]
        while layer is not None:
            sizes[layer.path] += size_bytes
            layer = layer.parent
    return sizes


def _name(name: str | None) -> str:
    return text.shortened(name or "", _NAME_CELLS)


def _parts(moment: Moment) -> list[int]:
    parts = [0] * _NOT_SPLIT
    for role, size_bytes in moment.role_bytes.items():
        parts[_ROLES.get(role, (role, _OTHER))[1]] += size_bytes
    return parts


def _moment(moment: Moment, floor_bytes: int, shared: Shared) -> Hashable:
    parts = _parts(moment)
    parts[_OTHER] -= floor_bytes
    phase = "backward" if moment.phase == "rerun" else moment.phase
    module = module_label(moment.module, phase)
    label = f"{moment.operation.name} in {module}" if moment.operation else module
    return round(moment.position, 4), shared[phase], shared[_name(label)], moment.is_peak, *parts


def _role(role: str, holders: list[Holder], shared: Shared) -> dict[str, Any]:
    title, part = _ROLES.get(role, (role, _OTHER))
    is_named = any(each.tensors or each.source or each.module for each in holders)
    rows = [_holder(holder) for holder in holders[:_MOST_HOLDERS] if is_named]
    if rest := holders[_MOST_HOLDERS:]:
        rows.append((sum(each.size_bytes for each in rest), f"{len(rest):,} more", "", ()))
    size_bytes = sum(each.size_bytes for each in holders)
    return {"title": title, "part": part, "bytes": size_bytes, "holders": shared[tuple(rows)]}


def _holder(holder: Holder) -> tuple[int, str, str, tuple[Hashable, ...]]:
    """A row is its size, its name, a remark and the rows that it opens to."""
    rows = list(map(_tensor, holder.tensors[:_MOST_TENSORS]))
    if rest := holder.tensors[_MOST_TENSORS:]:
        size_bytes = sum(each.size_bytes * each.count for each in rest)
        rows.append((size_bytes, f"{sum(each.count for each in rest):,} more", "", ()))
    module, line = module_label(holder.module, "other"), source_lines.place(holder.source or "")
    return holder.size_bytes, _name(module), _name(line), tuple(rows)


def _tensor(tensor: HeldTensor) -> tuple[int, str, str, tuple[()]]:
    copies = f"{tensor.count:,} \N{MULTIPLICATION SIGN} " if tensor.count > 1 else ""
    shape = "" if tensor.shape is None else str(list(tensor.shape))
    name = f"{copies}{tensor.dtype or 'tensor'}{shape}"
    maker = tensor.operator and f"made by {tensor.operator}"
    return tensor.size_bytes * tensor.count, _name(name), _name(maker), ()
