"""Context parallelism, by torch's ring attention. The Hugging Face Trainer has it built in."""

from collections.abc import Iterator

from optracker.analysis.edits.change import LIGHTNING, NEEDS_GPU, Change
from optracker.analysis.edits.language_model import language_model
from optracker.costs.work import Attention
from optracker.prediction.options import called_names
from optracker.prediction.passes.compiler.compile import shapes_vary
from optracker.prediction.pipeline import folded_graphs
from optracker.trace import Trace
from optracker.trace.caching import computed_once

_SPLITTING = '''\
def split_sequence(mesh, forward, input_ids, attention_mask=None, labels=None, **batch):
    """Give each GPU a part of the tokens, and share attention until backward ends."""
    if labels is None:
        return forward(input_ids=input_ids, attention_mask=attention_mask, **batch)
    labels = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=-100)
    items = batch.get("num_items_in_batch", (labels != -100).sum()) / mesh.size()
    positions = torch.arange(labels.shape[1], device=labels.device).repeat(1, 1)
    parts = {"input_ids": input_ids.clone(), "shift_labels": labels, "position_ids": positions}
    with contextlib.ExitStack() as stack:
        cut = list(parts.values())
        options = {"buffer_seq_dims": [1, 1, 1], "no_restore_buffers": set(cut)}
        stack.enter_context(context_parallel(mesh, buffers=cut, **options))
        batch.update(parts, labels=labels, num_items_in_batch=items)
        output = forward(attention_mask=torch.ones_like(labels), **batch)
        if output.loss.requires_grad:
            end, engine = stack.pop_all().close, torch.autograd.Variable._execution_engine
            output.loss.register_hook(lambda _: engine.queue_callback(end))
    torch.distributed.all_reduce(output.loss.data.div_(mesh.size()), group=mesh.get_group())
    return output'''


def missing(change: Change) -> str | None:
    """Why no switch gives this job the row's context parallelism."""
    framework, model = change.facts.framework, language_model(change.trace)
    if change.job.context_parallel > 1:
        return None if change.is_hugging_face else "the script sets its own context parallelism"
    if framework in LIGHTNING:
        return "Lightning has no context parallelism"
    if change.sharder in ("deepspeed", "fsdp1"):
        return "context parallelism needs FSDP2, and the job is sharded otherwise"
    if model is None or not model.kind.endswith("ForCausalLM"):
        return "only a causal language model of transformers is known to take a part of a sequence"
    is_called = model.has_own_loss and model.path in ("", "base_model.model")  # peft's wrapper
    if not (is_called or framework == "transformers"):
        return "the loop computes the loss itself, and would have to split the labels"
    attentions, parts = _attentions(change.trace), 2 * change.new.context_parallel
    if not attentions or any(each.masked or not each.causal for each in attentions):
        return "ring attention takes only causal scaled_dot_product_attention, without a mask"
    is_uneven = any(each.queries % parts for each in attentions) or shapes_vary(change.trace)
    if change.new.sequence_length not in (None, change.job.sequence_length):
        is_uneven = bool((change.new.sequence_length or 0) % parts)
    return f"each batch's length must be a multiple of {parts}" if is_uneven else None


def obstacles(change: Change) -> Iterator[str]:
    new, is_new = change.new, change.differs("context_parallel")
    if change.is_hugging_face and (is_new or change.differs("strategy")):
        shards = new.mesh.shard / new.context_parallel
        if not new.is_sharded or shards % 1 or (shards == 1 and new.mesh.data > 1):
            yield "accelerate's context parallelism needs FSDP over more GPUs than share a sequence"
    if change.splits_layers or (is_new and new.tensor_parallel > 1):
        yield "these changes do not split both the layers and the sequence"
    is_grouped = any(each.kv_heads != each.heads for each in _attentions(change.trace))
    if is_new and (new.attention == "math" or (is_grouped and new.precision == "32-true")):
        yield "ring attention needs a fused kernel, and this attention would get none"


def advise(change: Change) -> None:
    if change.new.context_parallel > 1 and change.differs("context_parallel"):
        change.sheet.advise(
            f"Each batch's length must be a multiple of {2 * change.new.context_parallel}. Masks "
            "are dropped, so pad only on the right, pack no texts and use no sliding window. Seed "
            "all processes alike. A GPU gets only the logits of its own tokens."
        )


def lines(change: Change) -> Iterator[str]:
    """The statements that make `model` split its batches, in a loop of the script's own."""
    new, sheet = change.new, change.sheet
    is_built_in = change.facts.framework == "transformers"
    if is_built_in or not change.job.context_parallel == 1 < new.context_parallel:
        return
    imports = ["import contextlib", "import functools", "import torch"]
    imports += ["from torch.distributed.device_mesh import init_device_mesh"]
    imports += ["from torch.distributed.tensor.experimental import context_parallel"]
    device_type = "next(model.parameters()).device.type"
    if change.facts.framework == "accelerate":  # the model is not on its GPU yet
        imports.append("from accelerate import PartialState")
        device_type = "PartialState().device.type"
    sheet.define("model", *imports, _SPLITTING)
    axes = f'{new.ranks, new.context_parallel}, mesh_dim_names=("dp", "cp")'
    yield f"mesh = init_device_mesh(\n    {device_type}, {axes}\n)  # untested: {NEEDS_GPU}"
    yield 'model.forward = functools.partial(split_sequence, mesh["cp"], model.forward)'


@computed_once
def _attentions(trace: Trace) -> set[Attention]:
    if "aten::scaled_dot_product_attention" not in called_names(trace):
        return set()
    works = (work for action in folded_graphs(trace)[0].actions for work in action.works)
    return {work.shape for work in works if isinstance(work.shape, Attention)}
