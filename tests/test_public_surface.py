"""Everything that must keep working in later releases. Add to it on purpose; never take away.

The GPUs' names are pinned in devices/test_catalogue.py, and the file formats by their fixtures.
"""

import argparse
import csv
import inspect
import json
from dataclasses import fields
from importlib import import_module
from pathlib import Path

import pytest
import yaml

import optracker
from lightning_jobs import TINY_GPT, artifacts, runs
from lightning_jobs import store as store
from optracker.cli import COMMANDS, main
from optracker.integrations.hydra.configs import compose_config

CONF = Path(__file__).resolve().parents[1] / "conf"

LISTING = "metrics metrics_threshold_ms blacklist"
WHAT_IFS = """precision tf32 attention torch_version gpus nodes strategy batch_size accumulation
    checkpointing compile optimizer quantize fp8 tensor_parallel sequence_parallel
    channels_last sequence_length fused_kernels offload context_parallel expert_parallel
    pipeline_parallel data_wait_ms"""
LINKS = "interconnect_gb_per_s network_gb_per_s"
RUN = "total_steps prices rank_by deadline_hours budget_usd cloud spot split_batch"

SIGNATURES = {
    "OpTrackerCallback": f"""steps * every_n_steps sample_probability device targets {LISTING}
        observers output_dir enabled {WHAT_IFS} {LINKS} {RUN}""",
    "OperationTracker": f"model * device {LISTING} observers",
    "compare": f"before after device * {WHAT_IFS} {LINKS}",
    "diagnose": f"trace device * {WHAT_IFS}",
    "dry_run": "make_module make_batch stage",
    "get_device": "name_or_yaml_path",
    "load_trace": "path * gpu",
    "plan": f"trace devices * {WHAT_IFS} {RUN}",
    "predict": f"trace device * {WHAT_IFS} anchor",
    "summarize": f"trace * device targets {WHAT_IFS} {LINKS} {RUN} anchor",
}
ATTRIBUTES = {
    "Device": f"""name architecture sm_count clock_mhz memory_gib bandwidth_gb_per_s l2_mib
        peak_tflops power_w interconnect gpus_per_node {LINKS}""",
    "Finding": "kind message source module saved_ms saved_bytes changes_arithmetic",
    "Observer": "on_start on_end scopes sample_probability needs_inputs",
    "OpTrackerCallback": "trace predictions findings",
    "OpTrackerError": "",
    "OpTrackerWarning": "",
    "Operation": """name step phase module source inputs children thread start_us end_us forward
        run_time_ms kernels missing_kernels metrics""",
    "OperationTracker": """track start_tracking stop_tracking get_tracked_trace push_observer
        pop_observer""",
    "Prediction": """device run_time_ms low_ms high_ms device_time_ms host_time_ms bound_by
        operations peak_memory_bytes fits memory anchored notes fed_step_ms samples_per_step
        tokens_per_step tight near_limit""",
    "Trace": "steps operations run_time_ms notes save",
}


def as_flags(settings):
    return " ".join("--" + name.replace("_", "-") for name in settings.split())


PREDICTING = (
    f"--device --gpu --no-tf32 --no-sequence-parallel --no-channels-last "
    f"{as_flags(WHAT_IFS)} {as_flags(LINKS)}"
)
FLAGS = {
    "train": "-m --multirun --config-dir --cfg",
    "dry-run": "-m --multirun --config-dir --stage",
    "run": "-m --multirun --config-dir",
    "predict": f"{PREDICTING} {as_flags(RUN)} --no-anchor --json",
    "plan": f"{PREDICTING} {as_flags(RUN)} --config-dir --largest-batch --top --json",
    "compare": f"{PREDICTING} --measured --fail-above --fail-memory-above --markdown --top --json",
    "report": f"{PREDICTING} {as_flags(RUN)} --no-anchor -o --output",
    "devices": "--json",
    "calibrate": "--output",
    "upload": "--tracking-uri",
}

SETTINGS = f"every_n_steps sample_probability steps device targets {WHAT_IFS} {LINKS} {RUN}"
TEXT_MODEL = "_target_ batch_size sequence_length vocabulary_size width layers dropout"
CONFIG_KEYS = {
    "train.yaml": "defaults seed largest_batch data",
    "logger/mlflow.yaml": "tracking_uri experiment_name run_name",
    "model/gpt.yaml": f"{TEXT_MODEL} heads",
    "model/lstm.yaml": TEXT_MODEL,
    "model/own.yaml": "_target_",
    "model/resnet.yaml": "_target_ batch_size image_size classes width blocks_per_stage dropout",
    "public/optracker/default.yaml": f"_target_ enabled output_dir {LISTING} {SETTINGS}",
    "trainer/default.yaml": """accelerator devices precision max_steps accumulate_grad_batches
        log_every_n_steps enable_checkpointing enable_model_summary""",
}

SPLIT = "data host_work forward backward optimizer other communication offload host"
COLUMNS = {
    "operations.csv": """step name phase module source inputs measured_ms predicted_ms predicted_on
        modelled flops bytes intensity measured_flops_per_s measured_bytes_per_s
        predicted_flops_per_s predicted_bytes_per_s caller recomputed added""",
    "predictions.csv": "gpu step_ms fits low_ms high_ms cost_usd",
}
JSON_KEYS = """measured predictions unsupported verdict recommended recommendation notes
    self_check_error findings holders"""
JSON_PREDICTION_KEYS = """device gpus nodes strategy precision batch_size run_time_ms low_ms high_ms
    bound_by peak_memory_bytes fits samples_per_s mfu steps hours price_per_hour cost_usd
    host_work_ms occasional_ms_per_step growth_bytes out_of_memory_step host_memory_bytes
    device_time_ms host_time_ms split_ms unmodelled_ms memory anchored notes accumulation
    tensor_parallel fed_step_ms tight allocated_bytes reserved_bytes tokens_per_s what_ifs
    validation_ms_per_step data_wait_ms near_limit"""


def test_exported_names():
    assert set(optracker.__all__) == {*SIGNATURES, *ATTRIBUTES}


@pytest.mark.parametrize("name", SIGNATURES)
def test_arguments(name):
    parameters = inspect.signature(getattr(optracker, name)).parameters.values()
    positional, _, keywords = SIGNATURES[name].partition("*")
    assert [p.name for p in parameters if p.kind != p.KEYWORD_ONLY] == positional.split()
    assert {p.name for p in parameters if p.kind == p.KEYWORD_ONLY} == set(keywords.split())


@pytest.mark.parametrize("name", ATTRIBUTES)
def test_attributes(name):
    kind = getattr(optracker, name)
    declared = [f.name for f in fields(kind)] if hasattr(kind, "__dataclass_fields__") else []
    assert set(ATTRIBUTES[name].split()) <= {*dir(kind), *declared}


def test_commands_and_flags():
    found = {}
    for command in COMMANDS:
        parser = argparse.ArgumentParser(add_help=False)
        import_module(f"optracker.cli.{command.replace('-', '_')}").add_arguments(parser)
        found[command] = {flag for action in parser._actions for flag in action.option_strings}
    assert found == {command: set(flags.split()) for command, flags in FLAGS.items()}


def test_config_keys():
    found = {
        path.relative_to(CONF).as_posix(): set(yaml.safe_load(path.read_text()))
        for path in CONF.rglob("*.yaml")
    }
    found["public/optracker/default.yaml"] = set(compose_config([], None).optracker)
    assert found == {name: set(keys.split()) for name, keys in CONFIG_KEYS.items()}


def test_mlflow_keys_files_and_columns(store, capsys):
    settings = ["optracker.targets=[T4]", "optracker.output_dir=out"]
    assert (
        main(["train", *TINY_GPT, "trainer.max_steps=2", "trainer.accelerator=cpu", *settings]) == 0
    )
    (run,) = runs(store)
    per_gpu = """step_ms step_low_ms step_high_ms memory_gib fits samples_per_s mfu run_hours
        cost_usd allocated_gib reserved_gib tight fed_step_ms tokens_per_s
        host_memory_gib""".split()  # noqa: SIM905
    assert set(run.data.metrics) - {"loss", "epoch"} == {
        *("measured_step_ms", "unmodelled_share", "recommended_run_hours", "recommended_cost_usd"),
        "measured_data_wait_ms",
        *(f"predicted_{figure}" for figure in per_gpu),
        *(f"{figure}/{gpu}" for figure in per_gpu for gpu in ("T4", "H100-SXM")),
        *(f"split_ms/{part}" for part in SPLIT.split()),
    }
    ours = {key.removeprefix("optracker/") for key in run.data.params if "optracker/" in key}
    listing = {"metrics", "metrics_threshold_ms", "blacklist.ops", "blacklist.modules"}
    assert ours == {*SETTINGS.split(), *listing}
    tags = {key.removeprefix("optracker.") for key in run.data.tags if key.startswith("optracker.")}
    assert tags == {"device", "bound_by", "recommended", "uploaded"}
    assert artifacts(store, run) == {
        *("trace.json.gz", "operations.csv", "predictions.csv"),
        *("timeline.json", "summary.svg", "report.html", "findings.md"),
    }
    for name, columns in COLUMNS.items():
        with Path("out", name).open(encoding="utf-8-sig") as file:
            assert next(csv.reader(file)) == columns.split()

    capsys.readouterr()
    assert main(["predict", "out/trace.json.gz", "--device", "T4", "--json"]) == 0
    document = json.loads(capsys.readouterr().out)
    assert set(document) == set(JSON_KEYS.split())
    assert set(document["predictions"][0]) == set(JSON_PREDICTION_KEYS.split())
