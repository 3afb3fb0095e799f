"""The type and range of each fact in the trace file. An absent fact is None."""

from typing import get_args

from optracker.trace.columns import Lists, Mappings, Nullable, Number, Objects, Plain
from optracker.trace.facts import DeepSpeed, Optimizer, RunFacts
from optracker.trace.growth import Growth, Release
from optracker.trace.schema import COUNT, DURATION, FIGURE, FLAG, POSITIVE, TEXT
from optracker.trace.timings import OccasionalCost, Rank, StepPart, TimeKind

_PROCESSES = Number(int, low=1, high=2**24)
_SHARE = Number(int, float, low=0, high=1)
_OPTIMIZER = Objects(Optimizer, {"name": TEXT, "foreach": Nullable(FLAG), "fused": Nullable(FLAG)})
_DEEPSPEED = Objects(DeepSpeed, dict.fromkeys(DeepSpeed._fields, COUNT) | {"overlaps": FLAG})
_OWNER = {
    "kind": Plain(str, among=get_args(TimeKind)),
    "name": Nullable(TEXT),
    "source": Nullable(TEXT),
}
_STEP_PART = Objects(StepPart, dict.fromkeys(StepPart._fields, DURATION) | _OWNER)
_OCCASIONAL_COST = Objects(
    OccasionalCost,
    dict.fromkeys(OccasionalCost._fields, DURATION)
    | {"occurrences": POSITIVE, "follows_epochs": FLAG}
    | {"every_steps": Nullable(Number(int, float, low=1, high=2**63))}
    | _OWNER,
)
_RANK = Objects(
    Rank,
    dict.fromkeys(Rank._fields, Nullable(DURATION))
    | {"rank": COUNT, "last_step": Nullable(COUNT), "peak_bytes": Nullable(COUNT)}
    | {"host_work": Nullable(_STEP_PART)},
)
_GROWTH = Objects(
    Growth,
    dict.fromkeys(Growth._fields, FLAG)
    | {"size_bytes": COUNT, "release": Plain(str, among=get_args(Release))}
    | {"kept_steps": Nullable(POSITIVE), "source": Nullable(TEXT), "holder": Nullable(TEXT)},
)
FACTS = Objects(
    RunFacts,
    {
        "origin": Plain(str, among=("live", "dry", "imported")),
        "hardware": Plain(str, among=("cpu", "cuda", "rocm", "other")),
        "gpu": Nullable(TEXT),
        "model": Nullable(TEXT),
        "torch_version": Nullable(TEXT),
        "precision": Nullable(TEXT),
        "matmul_tf32": Nullable(FLAG),
        "cudnn_tf32": Nullable(FLAG),
        "cudnn_benchmark": Nullable(FLAG),
        "attention_backends": Nullable(Lists(TEXT)),
        "optimizers": Lists(_OPTIMIZER),
        "batch_size": Nullable(COUNT),
        "accumulation": Nullable(POSITIVE),
        "world_size": Nullable(_PROCESSES),
        "nodes": Nullable(_PROCESSES),
        "strategy": Nullable(TEXT),
        "planned_steps": Nullable(COUNT),
        "steps_follow_epochs": Nullable(FLAG),
        "plain_step_ms": Nullable(DURATION),
        "data_wait_ms": Nullable(DURATION),
        "what_ifs": Nullable(Mappings(Plain(str, bool, int))),
        "sharded_modules": Nullable(Lists(TEXT)),
        "checkpointed_modules": Nullable(Lists(TEXT)),
        "compiled_modules": Nullable(Lists(TEXT)),
        "gather_dtype": Nullable(TEXT),
        "reduce_dtype": Nullable(TEXT),
        "unmodelled_settings": Nullable(Lists(TEXT)),
        "peak_allocated_bytes": Nullable(COUNT),
        "gpu_properties": Nullable(Mappings(FIGURE)),
        "accelerator": Nullable(TEXT),
        "loader_workers": Nullable(COUNT),
        "loader_ms": Nullable(DURATION),
        "loader_slowest_ms": Nullable(DURATION),
        "batches_seen": Nullable(COUNT),
        "validation_batches_per_step": Nullable(DURATION),
        "validation_follows_epochs": Nullable(FLAG),
        "coarse_dataflow": Nullable(FLAG),
        "upcasts_weights": Nullable(FLAG),
        "defers_reduction": Nullable(FLAG),
        "gradient_as_bucket_view": Nullable(FLAG),
        "deepspeed": Nullable(_DEEPSPEED),
        "framework": Nullable(TEXT),
        "fsdp_version": Nullable(POSITIVE),
        "transformers_models": Nullable(Lists(TEXT)),
        "embedding_modules": Nullable(Lists(TEXT)),
        "arguments": Nullable(Mappings(Plain(str, bool, int))),
        "sites": Nullable(Mappings(Plain(str))),
        "names": Nullable(Mappings(Plain(str))),
        "plain_steps": Nullable(COUNT),
        "plain_step_low_ms": Nullable(DURATION),
        "plain_step_high_ms": Nullable(DURATION),
        "step_after_tracking_ms": Nullable(DURATION),
        "step_parts": Nullable(Lists(_STEP_PART)),
        "occasional_costs": Nullable(Lists(_OCCASIONAL_COST)),
        "ranks": Nullable(Lists(_RANK)),
        "loader_pins_memory": Nullable(FLAG),
        "token_share": Nullable(_SHARE),
        "trimmed_share": Nullable(_SHARE),
        "idle_checkpointed_modules": Nullable(Lists(TEXT)),
        "growth": Nullable(Lists(_GROWTH)),
        "graphed_reserved_bytes": Nullable(COUNT),
        "gradient_dtype": Nullable(TEXT),
        "overlaps_reduction": Nullable(FLAG),
        "fp8_library": Nullable(TEXT),
        "stages_per_rank": Nullable(_PROCESSES),
        "balanced_routing": Nullable(FLAG),
        "traced_what_ifs": Nullable(Mappings(Plain(str, bool, int))),
    },
)
