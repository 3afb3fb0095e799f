"""A dry run traces the plain model, whole, and asks for the kernels and the layout of its job."""

import sys
from pathlib import Path

import pytest
import yaml

from dry_scripts import calls, traced
from optracker import OpTrackerError, predict
from optracker.jobs.accelerate_launch import FILE_VARIABLE
from optracker.prediction.resolving import resolve_options

pytestmark = pytest.mark.filterwarnings("ignore")

ON_EIGHT = ["optracker.gpus=8"]
LLAMA = """
    from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM
    from transformers import Trainer, TrainingArguments

    config = LlamaConfig(
        vocab_size=96, hidden_size=32, intermediate_size=64, num_hidden_layers=1,
        num_attention_heads=2,
    )
    config.save_pretrained("llama")
    rows = [dict.fromkeys(("input_ids", "labels"), torch.arange(24))] * 64
"""
TRAINER = """
    arguments = TrainingArguments("unused", per_device_train_batch_size=2, num_train_epochs=1, {})
    Trainer(AutoModelForCausalLM.from_pretrained("llama", {}), arguments, None, rows).train()
"""
OWN_LOOP = """
    from liger_kernel.transformers import (
        AutoLigerKernelForCausalLM, LigerFusedLinearCrossEntropyLoss, apply_liger_kernel_to_llama
    )

    {}
    optimizer = torch.optim.SGD(model.cuda().parameters())
    for batch in DataLoader(rows, 2):
        ids = batch["input_ids"].cuda()
        {}.backward()
        optimizer.step()
"""
PATCHED = "apply_liger_kernel_to_llama(); model = LlamaForCausalLM(config)"
SWITCHED = (
    "model = AutoLigerKernelForCausalLM.from_pretrained("
    "'llama', rope=False, rms_norm=False, swiglu=False).train()"
)
FUSED_LOSS = (
    "LigerFusedLinearCrossEntropyLoss()("
    "model.lm_head.weight, model.model(ids)[0].flatten(0, 1), ids.flatten())"
)
OWN_LOSS = "nn.functional.cross_entropy(model(ids).logits.flatten(0, 1), ids.flatten())"


@pytest.mark.parametrize(
    ("script", "fused"),
    [
        (TRAINER.format("use_liger_kernel=True", ""), True),
        (OWN_LOOP.format(SWITCHED, "model(ids, labels=ids).loss"), "loss"),
        (OWN_LOOP.format("model = LlamaForCausalLM(config)", FUSED_LOSS), "loss"),
        (OWN_LOOP.format(PATCHED, OWN_LOSS), None),
    ],
    ids=["Trainer", "auto class", "fused loss", "a loss that Liger never sees"],
)
def test_liger_needs_no_package(script, fused):
    trace = traced(LLAMA, script)

    assert (trace.facts.what_ifs or {}).get("fused_kernels") == fused
    assert (trace.facts.unmodelled_settings is None) == bool(fused)
    assert len(calls(trace, "aten::cross_entropy_loss")) == 1
    assert "liger_kernel" not in sys.modules or sys.modules["liger_kernel"].__file__


@pytest.mark.slow
@pytest.mark.trainers
def test_under_trl_liger_leaves_the_loss_to_trls_own_chunks():
    script = """
        import datasets, tokenizers, transformers, trl

        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"end": 0}, "end"))
        trl.SFTTrainer(
            LlamaForCausalLM(config),
            trl.SFTConfig("unused", use_liger_kernel=True),
            train_dataset=datasets.Dataset.from_list([{"input_ids": list(range(24))}] * 64),
            processing_class=transformers.PreTrainedTokenizerFast(
                tokenizer_object=words, eos_token="end"
            ),
        ).train()
    """
    trace = traced(LLAMA, script)

    assert (trace.facts.what_ifs, trace.facts.unmodelled_settings) == (
        {"fused_kernels": True},
        None,
    )
    assert not calls(trace, "aten::cross_entropy_loss")


def test_the_launchers_context_parallelism_offload_and_fp8(monkeypatch):
    sizes = {"parallelism_config_dp_shard_size": 2, "parallelism_config_cp_size": 4}
    config = {
        "distributed_type": "FSDP",
        "num_processes": 8,
        "mixed_precision": "fp8",
        "fp8_config": {"backend": "TE", "fp8_format": "HYBRID"},
        "fsdp_config": {"fsdp_version": 2, "fsdp_offload_params": True},
        "parallelism_config": sizes,
    }
    Path("launch.yaml").write_text(yaml.dump(config))
    monkeypatch.setenv(FILE_VARIABLE, "launch.yaml")

    trace = traced(LLAMA, TRAINER.format("", ""))
    facts = trace.facts

    assert facts.what_ifs == {"context_parallel": 4, "offload": "weights", "fp8": "tensorwise"}
    assert (facts.fp8_library, facts.unmodelled_settings) == ("transformer_engine", None)
    assert (facts.batch_size, facts.planned_steps) == (2, 64 // (2 * 2))
    assert calls(trace, "aten::embedding")[0].call.inputs[1].shape == (2, 24)


def test_a_model_that_transformers_shards_as_it_loads():
    sharded = "distributed_config={'fsdp_size': 4, 'ep_size': 2, 'fsdp_cpu_offload': True}"
    facts = traced(LLAMA, TRAINER.format("optim='paged_adamw_8bit'", sharded)).facts

    assert facts.what_ifs == {"expert_parallel": 2, "offload": "weights", "optimizer": "paged_8bit"}
    assert (facts.world_size, facts.strategy, facts.planned_steps) == (4, "fsdp", 64 // (2 * 4))
    assert (facts.upcasts_weights, facts.unmodelled_settings) == (False, None)


MESH = """
    from torch import distributed
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.pipelining import *
    from torch.distributed.tensor.experimental import context_parallel

    distributed.init_process_group("nccl")
    layers = [nn.Linear(8, 8) for _ in range(8)]
    model, loss_fn = nn.Sequential(*layers), lambda y, t: nn.functional.cross_entropy(y.mT, t)
    data = DataLoader(torch.randn(512, 16, 8), 16)
"""
STEPS = """
    optimizer = torch.optim.SGD(model.cuda().parameters())
    for x in data:
        x = x.cuda()
        {}
        optimizer.step()
"""
WITH_CONTEXT = (
    "with context_parallel({}, buffers=[x], buffer_seq_dims=[1]): model(x).sum().backward()"
)


@pytest.mark.parametrize(
    ("mesh", "step", "what_ifs", "named"),
    [
        (
            "(2, 4), mesh_dim_names=('dp', 'cp')",
            WITH_CONTEXT.format("mesh['cp']"),
            {"context_parallel": 4},
            "",
        ),
        ("(8,)", WITH_CONTEXT.format("mesh"), {"context_parallel": 8}, ""),
        ("(8,), mesh_dim_names=('tp',)", WITH_CONTEXT.format("mesh"), {"context_parallel": 8}, ""),
        (
            "(2, 4), mesh_dim_names=('dp', 'ep')",
            "model(x).sum().backward()",
            {"expert_parallel": 4},
            "own expert",
        ),
        (
            "(8,)",
            "distributed.all_to_all_single(x, x); model(x).sum().backward()",
            None,
            "own all-to-alls",
        ),
    ],
    ids=["named axis", "unnamed mesh", "misnamed axis", "axis in own code", "own all-to-all"],
)
def test_meshes(mesh, step, what_ifs, named):
    setup = f"mesh = init_device_mesh('cuda', {mesh})"
    trace = traced(MESH, setup, STEPS.format(step), overrides=ON_EIGHT)

    assert trace.facts.what_ifs == what_ifs
    assert [named in each for each in trace.facts.unmodelled_settings or ()] == [True] * bool(named)
    assert calls(trace, "aten::linear")[0].call.inputs[0].shape == (16, 16, 8)


TRACED_CUTS = """
    cuts = dict.fromkeys("246", SplitPoint.BEGINNING)
    pipe = pipeline(model, (torch.randn(2, 16, 8),), split_spec=cuts)
    group = distributed.new_group([0, 1, 2, 3])
    schedule = {}(pipe.build_stage(0, torch.device("cuda"), group), 8, loss_fn)
"""
BY_THE_MESH = """
    mesh = init_device_mesh("cuda", (4, 2), mesh_dim_names=("pp", "dp"))["pp"]
    count = 2 * mesh.size()
    size = 8 // count
    stages = [
        PipelineStage(model[at * size :][:size], at, count, "cuda", group=mesh.get_group())
        for at in range(0, count, mesh.size())
    ]
    schedule = ScheduleInterleaved1F1B(stages, 8, loss_fn)
"""
BY_HAND = """
    model, layers = model[:2], None
    group = distributed.new_group([0, 1, 2, 3])
    schedule = Schedule1F1B(PipelineStage(model, 0, 4, "cuda", group=group), 8, loss_fn)
"""


@pytest.mark.parametrize(
    ("setup", "stages_per_rank", "named"),
    [
        (TRACED_CUTS.format("Schedule1F1B"), None, None),
        (TRACED_CUTS.format("ScheduleGPipe"), None, ("ScheduleGPipe (predicted as 1F1B)",)),
        (BY_THE_MESH, 2, None),
    ],
    ids=["pipeline", "GPipe", "interleaved"],
)
def test_a_pipeline_is_traced_whole(setup, stages_per_rank, named):
    trace = traced(MESH, setup, STEPS.format("schedule.step(x)"), overrides=ON_EIGHT)
    facts = trace.facts

    assert facts.what_ifs == {"pipeline_parallel": 4, "accumulation": 8}
    assert (facts.stages_per_rank, facts.unmodelled_settings) == (stages_per_rank, named)
    assert (facts.batch_size, len(trace.parameters)) == (2, 16)
    assert [len(calls(trace, f"aten::{op}")) for op in ("linear", "cross_entropy_loss")] == [8, 1]


def test_a_pipeline_that_is_cut_by_hand_is_named_and_not_cut_again():
    trace = traced(MESH, BY_HAND, STEPS.format("schedule.step(x)"), overrides=ON_EIGHT)
    facts = trace.facts

    assert facts.what_ifs == {"accumulation": 8}
    assert facts.traced_what_ifs == {"pipeline_parallel": 4}
    assert resolve_options(trace, pipeline_parallel=4).pipeline_parallel == 1
    step = predict(trace, "H100")
    assert (step.fits, step.options.ranks, step.samples_per_step) == (None, 2, 2 * 16)
    with pytest.raises(OpTrackerError, match="this one ran with pipeline_parallel=4"):
        predict(trace, "H100", pipeline_parallel=2)


def test_deepspeeds_pipeline():
    script = """
        import deepspeed
        from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec

        ends = [TiedLayerSpec("ends", nn.Linear, 8, 8) for _ in range(2)]
        layers = [ends[0], *(LayerSpec(nn.Linear, 8, 8) for _ in range(4)), torch.relu, ends[1]]
        engine, *_ = deepspeed.initialize(
            model=PipelineModule(layers, num_stages=4, loss_fn=nn.MSELoss()),
            training_data=[(torch.ones(8), torch.ones(8))] * 512,
            config={"train_batch_size": 48, "train_micro_batch_size_per_gpu": 3},
        )
        for _ in range(10):
            engine.train_batch()
    """
    trace = traced(script, overrides=ON_EIGHT)

    assert trace.facts.what_ifs == {"pipeline_parallel": 4, "accumulation": 48 // (3 * 2)}
    assert (trace.facts.batch_size, trace.facts.unmodelled_settings) == (3, None)
    assert (len(calls(trace, "aten::linear")), len(trace.parameters)) == (6, 10)
