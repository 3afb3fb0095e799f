"""Running a job so that it can change no file."""

import gc
import multiprocessing
import os
import shutil
import signal
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar

from optracker.dryrun.guard import landlock, process, remarks
from optracker.dryrun.guard.audit import Watch
from optracker.dryrun.guard.overlay import Overlay
from optracker.dryrun.guard.programs import watch_programs
from optracker.dryrun.guard.redirect import classes_that_hold_file_functions, redirect_files
from optracker.dryrun.patches import MissingGuard, Patches
from optracker.dryrun.threads import Family
from optracker.errors import OpTrackerError, warn

T = TypeVar("T")

_one_at_a_time = threading.Lock()


class Sandbox:
    """Three layers guard the disk, each against what the one before it misses.

    Python's file functions are redirected to an overlay. An audit hook refuses Python's other
    writes. Landlock refuses those of compiled code and other programs.

    Attributes:
        notes: What was discarded or refused, once the job has ended.
        failed_programs: The commands that the user's code ran, and that ended with an error.
    """

    def __init__(self, scratch: str) -> None:
        self.overlay, self.threads = Overlay(scratch), Family()
        self.notes: list[str] = []
        self._start = self.overlay.cwd
        self.failed_programs: list[str] = []

    def run(self, job: Callable[[], T]) -> T:
        """The result of `job`, which should hold none of the job's own objects."""
        if (limits := remarks.uncovered(landlock.version())) is not None:
            warn(limits)
        watch = Watch(self.threads, self.overlay.scratch)
        try:
            with Patches(are_guards=True) as patches, _process_kept(self.overlay):
                result = self.threads.run(lambda: self._guarded(job, patches))
        except MissingGuard as missing:
            raise missing.error from None
        finally:
            self.threads.is_running = False
            watch.close()
        self.notes += remarks.discarded(*self.overlay.differences(), self._start)
        self.notes += remarks.refused(watch.refused, self._start)
        self.notes += remarks.failed_programs(self.failed_programs)
        return result

    def explanation(self, error: BaseException) -> OpTrackerError | None:
        """Our own error behind one of the job's, or an error that says how the guard caused it."""
        for cause in remarks.chain(error):  # Hydra's `instantiate`, for one, wraps it
            if isinstance(cause, OpTrackerError):
                return cause
        if message := remarks.denial(error, self.overlay.differences()[0], self._start):
            return OpTrackerError(message)
        return None

    def _guarded(self, job: Callable[[], T], patches: Patches) -> T:
        landlock.confine_this_thread(self.overlay.scratch)
        redirect_files(patches, self.overlay)
        watch_programs(patches, self.overlay, self.failed_programs)
        process.contain_threads(patches, self.threads)
        process.contain_signals(patches)
        process.contain_exit_handlers(patches)
        process.contain_log_files(patches)
        patches.spread_aliases(classes_that_hold_file_functions())
        try:
            return job()
        except BaseException as error:
            for cause in remarks.chain(error):
                traceback.clear_frames(cause.__traceback__)
            raise
        finally:
            gc.collect()  # a `__del__` of the job's may save, and must do so here


@contextmanager
def sandbox() -> Iterator[Sandbox]:
    """A sandbox with a scratch folder, which is deleted however the dry run ends."""
    if not _one_at_a_time.acquire(blocking=False):
        raise OpTrackerError("Another dry run is going on. A process runs one at a time.")
    with ExitStack() as cleanup:
        cleanup.callback(_one_at_a_time.release)
        try:
            folder = tempfile.TemporaryDirectory(prefix="optracker-", ignore_cleanup_errors=True)
            box = Sandbox(cleanup.enter_context(folder))
        except OSError as error:
            raise OpTrackerError(
                f"A dry run needs a scratch folder, and cannot make one ({error}). Set TMPDIR to "
                "a folder that can be written."
            ) from None
        cleanup.enter_context(_removed_on_sigterm(folder.name))
        yield box


def seal_this_process() -> None:
    """Keep whatever is left of the job from writing, while a command's process exits."""
    ended = Family()
    ended.is_running = False
    ended.adopt_this_thread()
    landlock.confine_this_thread(None)


@contextmanager
def _process_kept(overlay: Overlay) -> Iterator[None]:
    """Nothing of the process may point into the scratch folder afterwards."""
    start = overlay.cwd
    config: dict[str, Any] = multiprocessing.current_process()._config  # type: ignore[attr-defined]
    is_frozen = bool(gc.get_freeze_count())
    if not is_frozen:
        gc.freeze()  # so that a collection walks only the job's objects
    try:
        yield
    finally:
        if not is_frozen:
            gc.unfreeze()
        if overlay.has_moved:
            os.chdir(start)
        if str(config.get("tempdir")).startswith(overlay.scratch):
            del config["tempdir"]


@contextmanager
def _removed_on_sigterm(folder: str) -> Iterator[None]:
    process_id, set_handler = os.getpid(), signal.signal

    def end(number: int, _: object) -> None:
        if os.getpid() == process_id:  # the job's forks inherit this handler
            shutil.rmtree(folder, ignore_errors=True)
        set_handler(number, signal.SIG_DFL)
        signal.raise_signal(number)

    with ExitStack() as cleanup:
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            with suppress(ValueError):  # only the main thread can have a handler
                signal.signal(signal.SIGTERM, end)
                cleanup.callback(signal.signal, signal.SIGTERM, signal.SIG_DFL)
        yield
