"""Predicts, writes the reports and logs to MLflow in another process, while training goes on.

A thread would not do. It would hold the interpreter's lock for seconds, which slows every step and
spoils those that are timed, and MLflow's retries would draw from the user's random numbers. A
process also finishes its work if training is killed. It stays until the end, to log the curves.
"""

import gzip
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import BinaryIO

from optracker.errors import OpTrackerError
from optracker.integrations.answer import Answer
from optracker.integrations.mlflow import curve_file
from optracker.integrations.mlflow.runs import LoggedRun
from optracker.integrations.mlflow.store import with_store
from optracker.integrations.mlflow.uploading import upload
from optracker.integrations.ownership import TRACE_FILE
from optracker.signals import deferred
from optracker.trace.trace import read_trace

# Both delays count from the saving of the trace. A fit that ends sooner does this work once, at its
# end, so a loop of short fits starts no process and imports MLflow only once.
START_DELAY_S = 3.0
UPLOAD_DELAY_S = 10.0
CURVES_EVERY_S = 10.0

_LONGEST_RETRY_S = 600.0
_NICENESS = 10
_TIDYING_S = 2.0

News = Answer | LoggedRun | str
"""The completed answer comes first. Then comes the MLflow run, or why there is none so far."""


class EarlyAnswer:
    """Runs one process at a time. `on_news` is called on a thread of its own."""

    def __init__(self, limit_s: float, on_news: Callable[[News], None]) -> None:
        self._limit_s, self._on_news = limit_s, on_news
        self._job: bytes | None = None  # This is the one that is still wanted.
        self._process: subprocess.Popen[bytes] | None = None
        self._thread: threading.Timer | None = None
        self._turn = threading.Lock()

    def start(self, answer: Answer) -> None:
        """Starts a process after a delay, once the process of any earlier answer has ended."""
        self.cancel()
        times_s = time.time() + UPLOAD_DELAY_S, CURVES_EVERY_S, self._limit_s
        self._job = pickle.dumps((answer, *times_s))
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        self._thread = threading.Timer(START_DELAY_S, self._take_turn, (self._job, environment))
        self._thread.name, self._thread.daemon = "optracker-answer", True
        self._thread.start()

    def cancel(self) -> None:
        """Ends the process at once, unless it is writing files or logging them."""
        self._job = None
        if self._thread is not None:
            self._thread.cancel()
        if self._process is not None:
            self._process.terminate()

    def wait(self, limit_s: float) -> None:
        """Gives a cancelled process this long to finish its upload."""
        if (process := self._process) is not None:
            try:
                process.wait(limit_s)
            except subprocess.TimeoutExpired:
                process.send_signal(signal.SIGINT)  # It removes its scratch folder.
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_TIDYING_S)
                process.kill()
        if self._thread is not None:
            self._thread.join(_TIDYING_S)
        if self._turn.acquire(timeout=_TIDYING_S):  # An earlier thread may still be printing.
            self._turn.release()

    def _take_turn(self, job: bytes, environment: dict[str, str]) -> None:
        with self._turn:
            if job is self._job:
                self._follow(job, environment)

    def _follow(self, job: bytes, environment: dict[str, str]) -> None:
        news: News | None = None
        with (
            suppress(OSError, EOFError, pickle.UnpicklingError),
            subprocess.Popen(
                [sys.executable, "-m", __name__],
                stdin=subprocess.PIPE,  # The job holds the store's password.
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=environment,
                start_new_session=True,  # Ctrl-C is for the training.
            ) as process,
        ):
            self._process = process
            if job is not self._job:
                process.terminate()
            assert process.stdin and process.stdout
            process.stdin.write(job)
            process.stdin.flush()
            while True:  # The end of the process ends this.
                news = pickle.load(process.stdout)
                if isinstance(news, Answer) or job is self._job:
                    self._on_news(news)
        if job is self._job and not isinstance(news, LoggedRun | str):
            self._on_news("The process that works out the early answer did not finish")


def _main(parent: BinaryIO) -> None:
    def tell(news: News) -> None:
        with suppress(OSError):  # Training may have been killed.
            pickle.dump(news, parent)
            parent.flush()

    answer, upload_at_s, every_s, limit_s = pickle.load(sys.stdin.buffer)
    if assessment := answer.predict(read_trace([gzip.decompress(answer.files[TRACE_FILE])]), {}):
        answer.add_reports(assessment)
    del assessment
    with deferred():
        with suppress(OSError):  # The end of the fit tries again, and warns.
            answer.write()
        tell(answer)
    time.sleep(min(max(upload_at_s - time.time(), 0), UPLOAD_DELAY_S))
    _keep_logging(answer, every_s, limit_s, tell)


def _keep_logging(
    answer: Answer, every_s: float, limit_s: float, tell: Callable[[News], None]
) -> None:
    """Logs the answer and then each new point, until once after training has gone."""
    manifest, uri = answer.manifest, answer.manifest.destination.tracking_uri
    # The training process holds the other end of the pipe, and writes no more.
    training = threading.Thread(target=os.read, args=(0, 1), daemon=True)
    training.start()
    run: LoggedRun | None = None
    logged: list[curve_file.Point] = []
    pause_s, is_last = every_s, False
    while not is_last:
        is_last = not training.is_alive()
        try:
            if run is None:
                # Importing MLflow and creating its store take seconds, and may be cut off.
                with_store(uri, lambda connection: connection.client, limit_s)
                with deferred([signal.SIGTERM]):
                    tell(run := upload(manifest, answer.files, answer.folder, limit_s))
            elif (points := curve_file.read(answer.folder, manifest.id)) != logged:
                log = partial(curve_file.log, run.run_id, manifest.id, points)
                with deferred([signal.SIGTERM]):
                    with_store(uri, log, limit_s)
                logged = points
            pause_s = every_s
        except OpTrackerError as error:
            tell(str(error))
            pause_s = min(2 * pause_s, _LONGEST_RETRY_S)
        training.join(pause_s)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if hasattr(os, "nice"):
        os.nice(_NICENESS)
    _parent = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Nothing that a library prints may get into the pipe.
    _main(_parent)
