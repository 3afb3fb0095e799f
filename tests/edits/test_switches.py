"""Which of Liger, offload and the layouts a job is offered, and what its own ones become."""

from dataclasses import replace

import pytest

from dry_scripts import traced
from edits.test_what_is_printed import LOOP, MODEL, PLAIN, lightning_job, words
from optracker import plan
from optracker.analysis.edits.support import has_switch

DECODER = """
from transformers import LlamaConfig, LlamaForCausalLM

config = LlamaConfig(hidden_size=64, num_attention_heads=4, num_hidden_layers=1)
net = LlamaForCausalLM(config).cuda().train({training})
optimizer = torch.optim.AdamW(net.parameters())
for tokens in DataLoader(torch.ones(8, 36, dtype=torch.long), 2):
    tokens = tokens.cuda()
    {statement}
    optimizer.step()
"""
OWN_LOSS = "(output := net(tokens, labels=tokens)).loss.backward()"


@pytest.mark.parametrize(
    ("statement", "training", "has_liger", "has_ring"),
    [
        (OWN_LOSS, True, True, True),
        (OWN_LOSS, False, False, True),
        (f"{OWN_LOSS}; output.logits.argmax(-1)", True, False, False),
        ("net(tokens).logits.logsumexp(-1).mean().backward()", True, False, False),
    ],
)
def test_liger_needs_a_training_model_that_keeps_its_logits(
    statement, training, has_liger, has_ring
):
    trace = traced(DECODER.format(training=training, statement=statement))

    assert has_switch(trace, "fused_kernels", True) == has_liger
    assert has_switch(trace, "context_parallel", 2) == has_ring
    assert not has_switch(trace, "context_parallel", 4)  # 36 tokens make no 8 chunks
    assert not has_switch(trace, "expert_parallel", 2)


def test_what_a_framework_lacks_is_not_offered_and_is_said_in_words():
    trace = lightning_job("max_steps=9, gradient_clip_val=1.0")
    lacking = {"pipeline_parallel": 2, "context_parallel": 2, "offload": "optimizer"}
    (staged,) = plan(trace, "H100", gpus=2, pipeline_parallel=2, accumulation=4, **PLAIN)
    (offloaded,) = plan(trace, "H100", gpus=1, offload="weights", accumulation=1, **PLAIN)

    assert not any(has_switch(trace, *each) for each in lacking.items())
    assert has_switch(trace, "pipeline_parallel", 1)
    assert words(staged).startswith("This may fail, and is untested: Lightning has no pipelines.")
    assert "torchtitan, Megatron and NeMo Automodel have pipelines." in words(staged)
    assert "strategy" not in staged.trainer_args
    assert "for offload Lightning has only FSDP1, which neither clips" in words(offloaded)
    assert 'sharding_strategy="FULL_SHARD", cpu_offload=True,' in words(offloaded)
    assert offloaded.trainer_args["strategy"] == "fsdp_cpu_offload"


def test_a_strategy_that_is_named_keeps_its_offload_or_loses_it_as_asked():
    trace = lightning_job('max_steps=9, devices=2, strategy="deepspeed_stage_2_offload"')
    rows = plan(trace, "H100", gpus=2, strategy="fsdp", offload=["none", "optimizer"], **PLAIN)
    texts = {row.recipe.offload: words(row) for row in rows}

    assert "DeepSpeedStrategy( stage=3, offload_optimizer=True, )" in texts["optimizer"]
    assert "DeepSpeedStrategy( stage=3, )" in texts["none"]
    assert "make FusedAdam in its place" in texts["none"]


def test_a_script_with_its_own_stages_gets_no_code_for_the_whole_model():
    trace = traced(MODEL, LOOP)
    staged = {"world_size": 2, "what_ifs": {"pipeline_parallel": 2, "accumulation": 4}}
    trace = replace(trace, facts=replace(trace.facts, **staged))
    (row,) = plan(trace, "H100", gpus=2, **PLAIN | {"checkpointing": "full"})

    assert row.recipe.pipeline_parallel == 2
    assert "Change checkpointing from none to full." in words(row)
    assert "may fail" not in row.code
    assert "apply_plan" not in row.code
