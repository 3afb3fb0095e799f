"""`optracker dry-run`."""

import argparse
import atexit
import gc

from optracker.cli.run import add_overrides, check_overrides
from optracker.errors import OpTrackerError, forgiving
from optracker.errors.redaction import redact_config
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
        return _predict(args)
    finally:
        gc.set_threshold(*thresholds)


def _predict(args: argparse.Namespace) -> int:
    # These import torch, which --help does without.
    from optracker.analysis.planning import at_largest_batches
    from optracker.integrations.mlflow.runs import Destination
    from optracker.integrations.publishing import Publisher
    from optracker.integrations.scripts.dry import DryJob
    from optracker.integrations.scripts.understood import understood
    from optracker.report import logged, ranking, terminal

    if args.script:
        job = DryJob.of_script(args.script, args.overrides, args.config_dir)
    else:
        job = DryJob.of_configs(args.overrides, args.config_dir, args.stage)
    logger = job.options.logger
    run_name = logger.get("run_name") or f"{job.run_name} (dry run)"
    destination = Destination.new(
        run_name, logger.get("tracking_uri"), logger.get("experiment_name")
    )
    trace, settings = job.trace()
    terminal.show(f"\n{understood(job.name, trace, settings)}")
    plan = None
    with progress("predicting"):
        if job.wants_largest_batch:
            with forgiving("The largest batches were not found"):
                plan = at_largest_batches(trace, settings, {"gpus": [settings.gpus or 1]})
        metrics = logged.largest_batch_metrics(plan) if plan else None
        entries = list(logged.config_entries(redact_config(job.config)))
        publisher = Publisher(settings, destination, overrides=entries)
        published = publisher.finish(trace, "FINISHED", metrics)
    if plan:
        terminal.show(f"\n{ranking.plan_table(plan, len(plan.estimates), batches=True)}")
    is_whole = published.assessment and published.folder and bool(plan) == job.wants_largest_batch
    return 0 if is_whole else 1
