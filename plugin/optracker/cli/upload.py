"""`optracker upload`."""

import argparse
import os
from dataclasses import replace
from pathlib import Path

from optracker.errors import OpTrackerError
from optracker.integrations import run_folder
from optracker.integrations.mlflow import store as mlflow_store
from optracker.integrations.mlflow.uploading import upload
from optracker.report import terminal, text

_LIMIT_S = 300.0
_PASSWORDLESS = ("sqlite:", "file:", "databricks:")
_NO_PASSWORD = (
    " The folder keeps the store's URI without a user or password. If the store needs them, set "
    "MLFLOW_TRACKING_URI to the whole URI."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, help="the folder of one run, as the warning named it")
    parser.add_argument(
        "--tracking-uri",
        metavar="URI",
        help="where to log (default: MLFLOW_TRACKING_URI, else where the run was meant to go)",
    )


def run(args: argparse.Namespace) -> int:
    folder = args.folder.expanduser()
    manifest, files, replaced = run_folder.read(folder)
    for name in replaced:
        terminal.show(
            f"optracker: {text.plain(name)} has changed since the run, so it is left out."
        )
    given = args.tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
    uri = mlflow_store.tracking_uri(given or manifest.destination.tracking_uri)
    manifest = replace(manifest, destination=replace(manifest.destination, tracking_uri=uri))
    try:
        logged = upload(manifest, files, folder, _LIMIT_S)
    except OpTrackerError as error:
        may_lack_password = not given and "://" in uri and not uri.startswith(_PASSWORDLESS)
        advice = _NO_PASSWORD if may_lack_password else ""
        raise OpTrackerError(
            f"{error}.{advice} Nothing is lost: the upload can be repeated."
        ) from None
    for note in logged.renaming_notes:
        terminal.show(note)
    hint = mlflow_store.viewing_hint(logged.tracking_uri)
    terminal.show(f"MLflow: {text.plain(logged.address)}{hint}")
    return 0
