"""Reads and writes a run's folder. The folder never mixes two runs, and the user's files stay."""

import os
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from filelock import FileLock

from optracker.errors import OpTrackerError
from optracker.files import partial_file, place_new, write_atomically
from optracker.integrations import ownership
from optracker.integrations.mlflow import curve_file
from optracker.integrations.mlflow.manifest import MANIFEST_FILE, Manifest
from optracker.integrations.ownership import TRACE_FILE, choose_name, fingerprint, usual_name

_LOCK_FILE = ".optracker.lock"
_LOCK_LIMIT_S = 30.0
_COPYING_S = 2.0  # The files of one copy get times that are this far apart at most.


def write(folder: Path, manifest: Manifest, files: Mapping[str, bytes]) -> dict[str, str]:
    """Puts a run's files in place of our earlier ones. Returns their names, by the usual ones."""
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        # Nothing old is touched until the disk has had room for everything new.
        partials = {name: stack.enter_context(partial_file(folder, files[name])) for name in files}
        stack.enter_context(FileLock(folder / _LOCK_FILE, timeout=_LOCK_LIMIT_S))
        return _swap(folder, manifest, files, partials)


def read(folder: Path) -> tuple[Manifest, dict[str, bytes], list[str]]:
    """Returns the manifest, our files by their usual names, and the names of replaced files."""
    found = _find_manifest(folder)
    manifest = found[1] if found else Manifest.load(folder / MANIFEST_FILE)  # This says why not.
    for name in manifest.files:
        if not os.path.lexists(folder / name):
            raise OpTrackerError(f'"{folder / name}" is missing. Copy the whole folder again.')
    ours = _our_files(folder, manifest)
    files = {usual_name(name): ours[name] for name in manifest.files if name in ours}
    return manifest, files, [name for name in manifest.files if name not in ours]


def _swap(
    folder: Path, manifest: Manifest, files: Mapping[str, bytes], partials: Mapping[str, Path]
) -> dict[str, str]:
    """Another run's trace is deleted first, and the new trace is written last."""

    def is_taken(name: str) -> bool:
        return os.path.lexists(folder / name)

    path, old = _find_manifest(folder) or (folder / choose_name(MANIFEST_FILE, {}, is_taken), None)
    is_same_run = old is not None and old.id == manifest.id
    if old is not None and is_same_run and old.revision > manifest.revision:
        return {}  # The early answer has come after the last one.
    ours = _deletable(folder, path, old) if old else {}
    for name in sorted(ours, key=lambda name: usual_name(name) != TRACE_FILE):
        if not (is_same_run and usual_name(name) in files):
            (folder / name).unlink()
            del ours[name]
    if old is not None and not is_same_run:
        curve_file.path_in(folder, old.id).unlink(missing_ok=True)

    names = {usual: choose_name(usual, ours, is_taken) for usual in files}
    new = {names[usual]: [fingerprint(content)] for usual, content in files.items()}
    # Until each file is replaced, the manifest owns both its old content and its new.
    both = {name: known + ours.get(name, []) for name, known in new.items()}
    manifest = replace(manifest, files=list(new), fingerprints=both)
    with partial_file(folder, manifest.to_json()) as partial:
        (os.replace if old else place_new)(partial, path)
    for usual in sorted(files, key=TRACE_FILE.__eq__):
        (os.replace if names[usual] in ours else place_new)(partials[usual], folder / names[usual])
    if ours:
        write_atomically(path, replace(manifest, fingerprints=new).to_json())
    return names | {MANIFEST_FILE: path.name}


def _find_manifest(folder: Path) -> tuple[Path, Manifest] | None:
    for path in sorted(folder.glob(f"*{MANIFEST_FILE}"), reverse=True):
        if usual_name(path.name) == MANIFEST_FILE and path.is_file() and not path.is_symlink():
            with suppress(OpTrackerError):
                return path, Manifest.load(path)
    return None


def _our_files(folder: Path, manifest: Manifest) -> dict[str, bytes]:
    """Returns the content of each file that is still as we wrote it."""
    ours, known = {}, manifest.fingerprints
    for name in manifest.files:
        path = folder / name
        with suppress(OSError):
            if path.is_file() and ownership.may_be_ours(name, path.stat().st_size, known):
                content = path.read_bytes()
                if ownership.is_ours(name, content, known):
                    ours[name] = content
    return ours


def _deletable(folder: Path, manifest_path: Path, manifest: Manifest) -> ownership.Fingerprints:
    """Leaves out links, and files without a fingerprint that were changed after their run."""
    latest_s = manifest_path.stat().st_mtime + _COPYING_S
    return {
        name: [fingerprint(content)]
        for name, content in _our_files(folder, manifest).items()
        if not (folder / name).is_symlink()
        and (manifest.fingerprints is not None or (folder / name).stat().st_mtime <= latest_s)
    }
