"""`optracker train`."""

import argparse

_EXAMPLES = """\
examples:
  optracker train model=resnet optracker.device=L4
  optracker train -m model=gpt,lstm optracker.precision=32-true,bf16-mixed
  optracker train model._target_=my_file.MyModel model.hidden=512
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog, parser.formatter_class = _EXAMPLES, argparse.RawDescriptionHelpFormatter
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="KEY=VALUE",
        help="Hydra overrides of model (gpt, resnet, lstm), data, trainer, logger and optracker",
    )
    parser.add_argument(
        "-m", "--multirun", action="store_true", help="run a job for each combination of values"
    )
    parser.add_argument("--config-dir", metavar="FOLDER", help="a folder with configs of your own")
    parser.add_argument("--cfg", choices=["job"], help="print the job's config and do not train")


def run(args: argparse.Namespace) -> int:
    if args.cfg:
        from omegaconf import OmegaConf

        from optracker.errors.redaction import redact_config
        from optracker.integrations.hydra.configs import compose_config
        from optracker.report import terminal

        config = OmegaConf.to_container(compose_config(args.overrides, args.config_dir))
        terminal.show(OmegaConf.to_yaml(redact_config(config)).rstrip())
        return 0

    from optracker.integrations.hydra.training import train

    return train(args.overrides, args.config_dir, args.multirun)
