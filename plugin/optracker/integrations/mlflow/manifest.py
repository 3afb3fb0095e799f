"""mlflow.json: what a run's folder holds, and everything that is logged with it."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from optracker.errors import OpTrackerError
from optracker.errors.redaction import public_uri
from optracker.integrations.mlflow.runs import Destination
from optracker.integrations.ownership import Fingerprints

MANIFEST_FILE = "mlflow.json"
RUNNING, KILLED = "RUNNING", "KILLED"

_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """Everything that one `fit` logs.

    Attributes:
        revision: Rises each time that the fit brings its answer up to date.
        status: Ends the MLflow run, if that run is ours.
        files: The names of our files in the folder.
        fingerprints: Tell our files from the user's. Versions 0.1 and 0.2 wrote none.
    """

    id: str
    revision: int = 0
    time_ms: int
    destination: Destination
    status: str = "FINISHED"
    files: list[str] = field(default_factory=list)
    fingerprints: Fingerprints | None = None
    params: dict[str, str] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)
    description: str = ""

    def to_json(self) -> bytes:
        document = {"version": _VERSION, **asdict(self)}
        document["destination"]["tracking_uri"] = public_uri(self.destination.tracking_uri)
        return json.dumps(document, indent=1).encode()

    @classmethod
    def load(cls, path: Path) -> "Manifest":
        try:
            return cls._from_document(json.loads(path.read_bytes()), path)
        except OSError as error:
            raise OpTrackerError(
                f'Cannot read "{path}": {error.strerror}. Give the folder of one run, '
                "such as one of those in optracker_runs."
            ) from None
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            reason = f"{type(error).__name__}: {error}"
            raise OpTrackerError(f'"{path}" is damaged ({reason}). Copy it again.') from None

    @classmethod
    def _from_document(cls, document: dict[str, Any], path: Path) -> "Manifest":
        if document.pop("version") > _VERSION:
            raise OpTrackerError(f'"{path}" is from a newer optracker. Upgrade this one.')
        manifest = cls(**{**document, "destination": Destination(**document["destination"])})
        if not manifest.id.isalnum() or not isinstance(manifest.destination.tracking_uri, str):
            raise ValueError("its id or tracking URI is malformed")
        fingerprints = manifest.fingerprints or {}
        if any(Path(name).name != name for name in (*manifest.files, *fingerprints)):
            raise ValueError("it names a file outside its folder")
        if not all(isinstance(one, str) for known in fingerprints.values() for one in known):
            raise ValueError("a fingerprint is malformed")
        return manifest
