"""The hubs of Hugging Face and torch: their caches keep what is downloaded, and nothing is sent.

Configs, tokenizers and data are fetched, but no weights. A download runs outside the sandbox, so
the job itself can change a cache no more than any other folder.
"""

import os
from fnmatch import fnmatch
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from optracker.capture.fake.values import users_line
from optracker.dryrun.patches import Function, MissingGuard, Patches, named_arguments
from optracker.dryrun.shims.registry import shim
from optracker.dryrun.state import DryState
from optracker.errors import OpTrackerError

_WEIGHTS = ["*.safetensors", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.gguf", "*.h5", "*.msgpack"]
_SENDING = ("create_", "upload_", "preupload_", "delete_", "update_", "move_", "super_squash_")
_SURELY_SENDING = ("create_repo", "create_commit", "upload_file", "upload_folder")


@shim("huggingface_hub", is_guard=True)
def _hugging_face(hub: Any, patches: Patches, dry: DryState) -> None:
    def download(original: Function, *args: Any, **options: Any) -> Any:
        """A `local_dir` is no cache, so it is filled from the cache, inside the sandbox."""
        if options.get("cache_dir") is not None:  # the job may be in a folder that is not real
            options["cache_dir"] = os.path.abspath(os.path.expanduser(options["cache_dir"]))
        cached = dry.sandbox.threads.outside(original, *args, **options | {"local_dir": None})
        return cached if options.get("local_dir") is None else original(*args, **options)

    @patches.wrap(_home_of(hub, "hf_hub_download"), "hf_hub_download", aliases=True)
    def _(original: Function, repo_id: str, filename: str, **options: Any) -> Any:
        if _is_a_model(options) and any(fnmatch(filename, pattern) for pattern in _WEIGHTS):
            raise OpTrackerError(
                f"{users_line()}: a dry run downloads no weights, and cannot do without {filename} "
                f"of {repo_id} here. Build this model from its config, or give a local path."
            )
        return download(original, repo_id, filename, **options)

    @patches.wrap(_home_of(hub, "snapshot_download"), "snapshot_download", aliases=True)
    def _(original: Function, *args: Any, **options: Any) -> Any:
        if _is_a_model(options):
            own = options.get("ignore_patterns") or []
            options["ignore_patterns"] = [*([own] if isinstance(own, str) else own), *_WEIGHTS]
        return download(original, *args, **options)

    api = _home_of(hub, "HfApi")
    nothing = SimpleNamespace(repo_id="dry-run")
    names = {*_SURELY_SENDING, *(name for name in vars(api.HfApi) if name.startswith(_SENDING))}
    patches.answer(api.HfApi, " ".join(names), nothing)
    patches.answer(api, " ".join(names & set(vars(api))), nothing, aliases=True)


def _home_of(hub: Any, name: str) -> Any:
    """The module that defines one of the package's names."""
    if not hasattr(hub, name):
        raise MissingGuard(f"huggingface_hub.{name}")
    return import_module(getattr(hub, name).__module__)


def _is_a_model(options: dict[str, Any]) -> bool:
    return options.get("repo_type") in (None, "model")


@shim("torch.hub")
def _torch_hub(hub: Any, patches: Patches, dry: DryState) -> None:
    outside = dry.sandbox.threads.outside
    patches.wrap(hub, "_get_cache_or_reload")(outside)

    @patches.wrap(hub, "download_url_to_file", aliases=True)
    def _(original: Function, *args: Any, **kwargs: Any) -> Any:
        given = named_arguments(original, *args, **kwargs)
        target = os.path.realpath(os.path.expanduser(given["dst"]))
        if os.path.exists(target) or not target.startswith(
            os.path.realpath(hub.get_dir()) + os.sep
        ):
            return original(**given)
        outside(os.makedirs, os.path.dirname(target), exist_ok=True)
        return outside(original, **given | {"dst": target})
