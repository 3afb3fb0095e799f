"""`optracker dry-run`."""

import argparse
import atexit
import gc
from pathlib import Path

from optracker.cli.run import add_overrides, check_overrides
from optracker.errors import OpTrackerError
from optracker.integrations.scripts.progress import progress

TAKES_SCRIPT = True

_EXAMPLES = """\
All that follows the script is its own.

examples:
  optracker dry-run finetune.py --model meta-llama/Llama-3.1-8B
  optracker dry-run -m optracker.device=A100,H100 optracker.total_steps=5000 train.py
  optracker dry-run model=gpt model.layers=48 optracker.precision=bf16-mixed
  optracker dry-run model._target_=my_file.MyModel optracker.gpus=8 optracker.strategy=fsdp
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog, parser.formatter_class = _EXAMPLES, argparse.RawDescriptionHelpFormatter
    parser.usage = "%(prog)s [options] [KEY=VALUE ...] [SCRIPT.py [ARGS ...]]"
    add_overrides(parser, "optracker, trainer and logger; without a script, model and data too")
    parser.add_argument(
        "--stage",
        choices=["train", "predict"],
        default="train",
        help="training_step with the optimizers (the default), or predict_step",
    )


def run(args: argparse.Namespace) -> int:
    check_overrides(args.overrides)
    if args.script and args.stage != "train":
        raise OpTrackerError("--stage is for the configs. A script is traced where it trains.")
    if args.multirun:
        from optracker.integrations.scripts.sweep import sweep

        command = ["dry-run", "--stage", args.stage]
        return sweep(command, args.overrides, args.config_dir, args.script)
    thresholds = gc.get_threshold()
    # Most of what is made is the libraries' code, which lasts. Walking it takes seconds.
    gc.set_threshold(100_000, 50, 1000)
    atexit.register(gc.freeze)
    try:
        return _run_script(args) if args.script else _run_configs(args)
    finally:
        gc.set_threshold(*thresholds)


def _run_script(args: argparse.Namespace) -> int:
    from optracker.integrations.mlflow.runs import Destination
    from optracker.integrations.publishing import publish
    from optracker.integrations.scripts.dry import GROUPS, trace_script
    from optracker.integrations.scripts.options import read_options
    from optracker.integrations.scripts.understood import understood
    from optracker.report import terminal

    script, *arguments = args.script
    options = read_options(args.overrides, args.config_dir, GROUPS)
    name = options.logger["run_name"] or f"{Path(script).name} (dry run)"
    destination = Destination.new(**options.logger | {"run_name": name})
    trace, settings = trace_script(script, arguments, options)
    terminal.show(f"\n{understood(Path(script).name, trace, settings)}")
    with progress("predicting"):
        published = publish(trace, settings, destination)
    return 0 if published.assessment and published.folder else 1


def _run_configs(args: argparse.Namespace) -> int:
    # These import torch, which --help does without.
    from optracker.integrations.hydra.batch_plan import plan_largest_batches
    from optracker.integrations.hydra.configs import compose_config, destination_of, plain
    from optracker.integrations.hydra.workload import Workload
    from optracker.integrations.lightning.dry_run import trace_workload
    from optracker.integrations.publishing import forgiving, publish
    from optracker.integrations.scripts.understood import understood
    from optracker.prediction import check_options
    from optracker.report import logged, ranking, terminal

    config = compose_config(args.overrides, args.config_dir)
    if not isinstance(config.largest_batch, bool):
        raise OpTrackerError(
            f"largest_batch: expected true or false, not {config.largest_batch!r}."
        )
    workload = Workload(config)
    settings = workload.settings = workload.settings.with_overrides()
    check_options(settings.main_device(None), **settings.what_ifs)
    with progress(f"tracing {workload.name}"):
        trace = trace_workload(workload, stage=args.stage)

    plan = None
    if config.largest_batch:
        with (
            forgiving("The largest batches were not found"),
            progress("finding the largest batches"),
        ):
            plan = plan_largest_batches(workload, trace, args.stage)
    name = plain(config, "logger").get("run_name") or f"{workload.name} (dry run)"
    metrics = logged.largest_batch_metrics(plan) if plan else None
    terminal.show(understood("the configs", trace, settings))
    published = publish(trace, settings, destination_of(config, str(name)), extra_metrics=metrics)
    if plan:
        terminal.show(f"\n{ranking.plan_table(plan, len(plan.estimates), batches=True)}")
    is_whole = published.assessment and published.folder and bool(plan) == config.largest_batch
    return 0 if is_whole else 1
