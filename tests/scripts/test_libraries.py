"""The pretences of transformers, peft, bitsandbytes, accelerate, timm and torchvision."""

from pathlib import Path

import pytest

from dry_scripts import calls, traced, written

CONFIG = """{"model_type": "llama", "hidden_size": 64, "intermediate_size": 128, "vocab_size": 1000,
"num_hidden_layers": 2, "num_attention_heads": 2, "dtype": "bfloat16"}"""
DATA = """
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig, Trainer, TrainingArguments
    tokens, mask = torch.arange(32), torch.arange(32) < 20
    data = [{"input_ids": tokens, "labels": tokens, "attention_mask": mask}] * 1000
"""
LOOP = """
    while True:
        model(torch.randn(2, 3, 32, 32)).sum().backward()
        optimizer.step()
"""


@pytest.fixture
def llama():
    """A model's folder without its weights."""
    pytest.importorskip("accelerate")
    Path("llama").mkdir()
    Path("llama/config.json").write_text(CONFIG)


def test_the_hugging_face_trainer(llama):
    trace = traced(
        DATA,
        """
        model = AutoModelForCausalLM.from_pretrained(
            "llama", dtype=torch.float32, attn_implementation="flash_attention_2", device_map="cuda"
        )
        arguments = TrainingArguments(
            "out", bf16=True, tf32=True, per_device_train_batch_size=4, num_train_epochs=2,
            gradient_accumulation_steps=8, save_steps=1, logging_steps=1, torch_compile=True,
            deepspeed={"zero_optimization": {"stage": 2}}, report_to="mlflow", push_to_hub=True,
        )
        model.save_pretrained("before")
        Trainer(model, arguments, train_dataset=data).train()
        """,
        overrides=["optracker.gpus=2"],
    )

    facts = trace.facts
    assert (facts.world_size, facts.strategy, facts.precision) == (2, "zero2", "bf16-true")
    assert facts.what_ifs == {"tf32": True, "compile": True, "accumulation": 8}
    assert (facts.batch_size, facts.planned_steps) == (4, 2 * 16)  # 125 batches on a rank
    assert (facts.model, calls(trace, "aten::linear")[-1].module) == ("LlamaForCausalLM", "lm_head")
    attention = calls(trace, "optracker::flash_attention")
    assert [op.inputs[3:6] for op in attention] == [(20, 20, True)] * 2  # without the padding
    (note,) = trace.notes
    assert note.endswith("before/model.safetensors, before/config.json).")
    assert written() == ["llama/config.json"]


def test_mixed_precision_leaves_the_scripts_own_autocast_on(llama):
    trace = traced(
        """
        from accelerate import Accelerator
        model = Accelerator(mixed_precision="bf16").prepare(nn.Linear(32, 8))
        optimizer = torch.optim.SGD(model.parameters())
        model = torch.autocast("cuda", torch.bfloat16)(model)
        """,
        LOOP,
    )

    assert calls(trace, "aten::linear")[0].autocast == "bfloat16"


def test_qlora(llama):
    pytest.importorskip("bitsandbytes")
    pytest.importorskip("peft")

    trace = traced(
        DATA,
        """
        from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
        quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.bfloat16)
        model = AutoModelForCausalLM.from_pretrained("llama", quantization_config=quantization)
        model = prepare_model_for_kbit_training(model)
        model = get_peft_model(model, LoraConfig(target_modules=["q_proj"]))
        arguments = TrainingArguments("out", bf16=True, optim="paged_adamw_8bit", max_steps=1)
        Trainer(model, arguments, train_dataset=data).train()
        """,
    )

    dtypes = {p.name.split(".")[-2]: p.dtype for p in trace.parameters}
    assert trace.facts.what_ifs == {"quantize": "nf4", "optimizer": "paged_8bit"}
    assert (dtypes["up_proj"], dtypes["lm_head"]) == ("bfloat16", "float32")
    assert sum(p.trainable for p in trace.parameters) == 2 * 2
    assert any(op.recomputed for op in trace.operations)


def test_bitsandbytes_own_layers():
    pytest.importorskip("bitsandbytes")

    trace = traced(
        """
        import bitsandbytes as bnb
        model = nn.Sequential(nn.Linear(32, 32), bnb.nn.Linear8bitLt(32, 8)).cuda()
        optimizer = bnb.optim.Lion(model[0].parameters())
        """,
        LOOP,
    )

    assert trace.facts.what_ifs == {"quantize": "int8"}
    assert trace.parameters[2][2:] == ((8, 32), "float16", False)


def test_accelerate(llama):
    trace = traced(
        DATA,
        """
        from accelerate import Accelerator
        accelerator = Accelerator(mixed_precision="fp16", gradient_accumulation_steps=4)
        model = AutoModelForCausalLM.from_pretrained("llama", dtype=torch.float32)
        data[9] = {key: value.repeat(2) for key, value in data[9].items()}
        optimizer = torch.optim.AdamW(model.parameters())
        model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(data))
        accelerator.save_state("state")
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch).loss)
                optimizer.step()
                optimizer.zero_grad()
        """,
    )

    assert (trace.facts.precision, trace.facts.what_ifs) == ("16-mixed", {"accumulation": 4})
    lengths = [calls(trace, "aten::linear", step)[0].inputs[0].shape[1] for step in (0, 1)]
    assert lengths == [32, 64]
    assert written() == ["llama/config.json"]


@pytest.mark.vision
@pytest.mark.parametrize(
    ("library", "model"),
    [
        ("timm", "timm.create_model('resnet18', pretrained=True, num_classes=3)"),
        ("torchvision", "torchvision.models.resnet18(weights='DEFAULT')"),
    ],
)
def test_pretrained_vision_models_download_nothing(library, model, monkeypatch):
    pytest.importorskip(library)
    monkeypatch.setattr("socket.getaddrinfo", lambda *_: pytest.fail("it went online"))

    setup = f"import {library}\nmodel = {model}\noptimizer = torch.optim.SGD(model.parameters())"
    assert len(calls(traced(setup, LOOP), "aten::conv2d")) == 20


def test_flex_attention_is_one_operator_with_its_masks_density():
    trace = traced(
        """
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention
        attend = torch.compile(flex_attention)
        mask = create_block_mask(lambda b, h, q, k: q >= k, None, None, 32768, 32768, "cuda")
        model = nn.Linear(64, 64).cuda()
        optimizer = torch.optim.SGD(model.parameters())
        while True:
            x = model(torch.randn(1, 8, 32768, 64, device="cuda"))
            attend(x, x, x, block_mask=mask).sum().backward()
            optimizer.step()
        """
    )

    (forward,) = calls(trace, "optracker::flex_attention")
    names = [call.name for op in trace.operations for call in op.call.walk()]
    assert forward.inputs[3] == pytest.approx(257 / 512)  # of 256 x 256 blocks
    assert names.count("optracker::flex_attention_backward") == 1
    assert max(storage.size_bytes for storage in trace.records[0].storages) == 2**26
