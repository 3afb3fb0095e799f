"""One sentence on what holds the memory at the peak."""

from collections import Counter

from optracker.analysis.labels import short_source
from optracker.prediction import Prediction
from optracker.prediction.growth import amount
from optracker.prediction.memory import HeldTensor, Holder, Memory, Moment
from optracker.prediction.passes.chunks import is_loss

_NOUNS = {
    "parameter": "weights",
    "buffer": "buffers",
    "gradient": "gradients",
    "optimizer_state": "optimizer state",
    "activation": "activations",
    "input": "inputs",
    "communication": "communication buffers",
    "kept": "tensors of earlier steps",
}
_PHASES = {
    "forward": "in the forward pass",
    "rerun": "in the backward pass",
    "backward": "in the backward pass",
    "optimizer": "in the optimizer",
    "other": "between the passes",
}


def peak_sentence(step: Prediction) -> str | None:
    """Such as "Memory peaks in the loss: 6.1 GiB of logits from model.py:88."."""
    memory = step.memory
    if memory is None:
        return None
    if memory.not_split_bytes:
        return f"The profile does not tell what holds {amount(memory.not_split_bytes)} of the peak."
    peak = next((moment for moment in memory.course if moment.is_peak), None)
    found = _by_noun(memory)
    if peak is None or not found:
        return None
    noun = max(found, key=lambda noun: found[noun].total())
    size_bytes, origin = found[noun].total(), ""
    [(largest, largest_bytes)] = found[noun].most_common(1)
    if largest.source and noun not in ("weights", "gradients", "optimizer state"):
        line_bytes = sum(n for each, n in found[noun].items() if each.source == largest.source)
        origin = f" from {short_source(largest.source)}"
        if noun != "logits" and amount(line_bytes) != amount(size_bytes):
            origin = f", {amount(line_bytes)} of them{origin}"
        elif noun != "logits" and largest.module and largest_bytes < size_bytes:
            # One line calls the whole model, so a module tells more.
            origin = f", {amount(largest_bytes)} of them in {largest.module}"
    return f"Memory peaks {_place(memory, peak)}: {amount(size_bytes)} of {noun}{origin}."


def _place(memory: Memory, peak: Moment) -> str:
    if memory.in_validation:
        return "in validation"
    return "in the loss" if peak.operation and is_loss(peak.operation.name) else _PHASES[peak.phase]


def _by_noun(memory: Memory) -> dict[str, Counter[Holder]]:
    held = [(holder, tensor) for holder in memory.holders for tensor in holder.tensors]
    logits = max((tensor.elements for _, tensor in held if is_loss(tensor.operator)), default=0)

    def noun_of(holder: Holder, tensor: HeldTensor) -> str:
        # Labels that are shifted by one make the loss's tensors a little smaller.
        is_alike = abs(tensor.elements - logits) <= 0.02 * logits
        is_logits = is_alike and holder.role == "activation" and len(holder.module_bytes) < 2
        return "logits" if is_logits else _NOUNS[holder.role]

    sizes = [(noun_of(h, t), h, t.size_bytes * t.count) for h, t in held]
    sizes += [(_NOUNS[h.role], h, h.size_bytes) for h in memory.holders if h.role == "kept"]
    found: dict[str, Counter[Holder]] = {}
    for noun, holder, size_bytes in sizes:
        found.setdefault(noun, Counter())[holder._replace(tensors=(), module_bytes=())] += (
            size_bytes
        )
    return found
