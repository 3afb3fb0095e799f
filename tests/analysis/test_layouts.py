"""Plans and findings for a long-context mixture of experts."""

from dataclasses import replace
from itertools import product

import pytest

from dry_scripts import traced
from optracker import diagnose, get_device, predict
from optracker.analysis.planning import search
from optracker.analysis.savings import other_framework
from optracker.settings import Settings
from report_traces import with_facts

pytestmark = pytest.mark.filterwarnings("ignore")

SCRIPT = """
    from transformers import AutoModelForCausalLM, Qwen3MoeConfig, Trainer, TrainingArguments

    Qwen3MoeConfig(
        vocab_size=64_000, hidden_size=2048, num_hidden_layers=2, num_attention_heads=16,
        num_experts=128, num_experts_per_tok=1, moe_intermediate_size=1024, use_cache=False,
    ).save_pretrained("moe")
    rows = [dict.fromkeys(("input_ids", "labels"), torch.arange(16_384))] * 64
    arguments = TrainingArguments(
        "unused", per_device_train_batch_size=1, num_train_epochs=1, bf16=True, fsdp=True,
        fsdp_config={"version": 2},
    )
    Trainer(AutoModelForCausalLM.from_pretrained("moe"), arguments, None, rows).train()
"""
PLAIN = {"compile": [False], "checkpointing": ["none"], "strategy": ["fsdp"], "gpus": [4]}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("moe"))
        return traced(SCRIPT, overrides=["optracker.gpus=4"])


def gpu(memory_gib, **changes):
    name = f"H100-{memory_gib}"
    h100 = get_device("H100")
    return replace(
        h100, name=name, extends=h100.name, memory_gib=memory_gib, host_memory_gib=512, **changes
    )


def planned(trace, device, **lists):
    return search(trace, Settings(device=device, targets=(device,)), PLAIN | lists)


@pytest.mark.parametrize("memory_gib", [80, 20, 13])
def test_single_steps_reach_what_trying_every_combination_finds(job, memory_gib):
    device, times_ms = gpu(memory_gib), []
    row = planned(job, device, expert_parallel=[1]).best
    for fused, offload, parts in product((False, "loss", True), ("none", "weights"), (1, 2, 4)):
        layout = {"context_parallel": parts, "accumulation": parts, "offload": offload}
        step = predict(job, device, fused_kernels=fused, **layout)
        if step.fits:
            times_ms.append(step.run_time_ms * 1.06**step.tight)
    assert row.prediction.fits
    assert row.prediction.samples_per_step == 4
    assert row.prediction.run_time_ms <= 1.03 * min(times_ms)
    assert ("weights offloaded" in row.changes) == (memory_gib == 13)


def test_without_fused_kernels_a_plan_divides_the_sequence(job):
    recipe = planned(job, gpu(26), fused_kernels=[False], expert_parallel=[1]).best.recipe
    assert (recipe.context_parallel, recipe.batch_size * recipe.accumulation) == (2, 2)


def test_a_plan_counts_on_no_host_that_it_does_not_know(job):
    unknown = replace(gpu(13), host_memory_gib=None)
    alone = {"gpus": [1], "fused_kernels": [True]}
    assert planned(job, gpu(13), **alone).best.recipe.offload == "weights"
    assert planned(job, unknown, **alone).best is None
    asked = planned(job, unknown, offload=["weights"], **alone).listed[0].prediction
    assert (asked.fits, asked.fit_doubts) == (None, ("the host's memory",))


def test_a_layout_that_the_framework_lacks_is_told_and_not_planned(job):
    slow_links = gpu(80, interconnect_gb_per_s=20)
    assert planned(job, slow_links).best.recipe.expert_parallel == 4
    lightning = with_facts(job, framework="lightning")
    plan = planned(lightning, slow_links)
    assert plan.best.recipe.gpus_per_rank == plan.best.recipe.expert_parallel == 1
    saving = other_framework(plan, PLAIN)
    assert "needs another framework" in str(saving)
    assert saving.row.prediction.run_time_ms < 0.8 * plan.best.prediction.run_time_ms


def kinds(trace, device, **what_ifs):
    return {finding.kind: finding for finding in diagnose(trace, device, **what_ifs)}


def test_findings_divide_the_sequence_and_the_experts_only_where_the_job_can(job):
    device = gpu(20, interconnect_gb_per_s=20)
    found = kinds(job, device)
    assert found["long_sequence"].saving.makes_fit
    assert "among 4 GPUs" in found["expert_parallel"].message
    in_lightning = kinds(with_facts(job, framework="lightning"), device)
    assert not in_lightning.keys() & {"long_sequence", "expert_parallel"}


def test_smaller_micro_batches_shrink_the_bubble(job):
    layout = {"gpus": 2, "pipeline_parallel": 2, "batch_size": 2, "accumulation": 1}
    finding = kinds(job, gpu(200), **layout)["pipeline_bubble"]
    assert "2 micro-batches of 1" in finding.message
    assert finding.saved_ms > 0
