"""Running a script in this process, as `python script.py` would."""

import sys
import traceback
import warnings
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from optracker.errors import OpTrackerError, OpTrackerWarning

_OURS = str(Path(__file__).parents[2])


def script_path(script: str) -> Path:
    path = Path(script).expanduser()
    if not path.is_file():
        raise OpTrackerError(f'There is no script "{script}" in {Path.cwd()}.')
    return path.absolute()


def run_as_main(script: str, arguments: Sequence[str]) -> None:
    """Run a script. `runpy` would take `__main__` away before its threads and workers are done."""
    path = script_path(script)
    main = ModuleType("__main__")
    main.__file__, main.__loader__ = str(path), SourceFileLoader("__main__", str(path))
    sys.modules["__main__"] = main
    sys.argv = [str(Path(script).expanduser()), *arguments]
    sys.path.insert(0, str(path.resolve().parent))
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(main))


def unmute_warnings() -> None:
    """Many scripts ignore all warnings. Ours are still shown, unless a filter names their class."""
    actions = {action for action, _, kind, *_ in warnings.filters if kind is OpTrackerWarning}
    if actions <= {"default"}:
        warnings.simplefilter("default", OpTrackerWarning)


def print_traceback(error: BaseException) -> None:
    """Print a traceback as Python would, without our frames above and between the script's."""
    report = traceback.TracebackException.from_exception(error)
    last = report.stack[-1]
    is_our_fault = last.filename.startswith(_OURS) and not isinstance(error, SyntaxError)
    report.stack[:] = [f for f in report.stack if not f.filename.startswith(_OURS)]
    if is_our_fault:
        report.stack.append(last)
    print("".join(report.format()), end="", file=sys.stderr)
