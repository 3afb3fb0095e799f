"""Predicts, writes the reports and logs to MLflow in another process, while training goes on.

A thread would not do. It would hold the interpreter's lock for seconds, which slows every step and
spoils those that are timed, and MLflow's retries would draw from the user's random numbers. A
process also finishes its work if training is killed.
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
from typing import BinaryIO

from optracker.errors import OpTrackerError
from optracker.integrations.answer import Answer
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

_NICENESS = 10
_TIDYING_S = 2.0

News = Answer | LoggedRun | str
"""The completed answer comes first. Then comes the MLflow run, or the reason why there is none."""


class EarlyAnswer:
    """Starts the process after a delay. `on_news` is called on a thread of its own."""

    def __init__(self, answer: Answer, limit_s: float, on_news: Callable[[News], None]) -> None:
        self._job = pickle.dumps((answer, time.time() + UPLOAD_DELAY_S, limit_s))
        self._environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        self._on_news = on_news
        self._process: subprocess.Popen[bytes] | None = None
        self._is_cancelled = False
        self._thread = threading.Timer(START_DELAY_S, self._follow)
        self._thread.name, self._thread.daemon = "optracker-answer", True
        self._thread.start()

    def cancel(self) -> None:
        """Ends the process at once, unless it is writing files or logging them."""
        self._is_cancelled = True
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
        self._thread.join(_TIDYING_S)

    def _follow(self) -> None:
        news: News | None = None
        with (
            suppress(OSError, EOFError, pickle.UnpicklingError),
            subprocess.Popen(
                [sys.executable, "-m", __name__],
                stdin=subprocess.PIPE,  # The job holds the store's password.
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=self._environment,
                start_new_session=True,  # Ctrl-C is for the training.
            ) as process,
        ):
            self._process = process
            if self._is_cancelled:
                process.terminate()
            assert process.stdin and process.stdout
            process.stdin.write(self._job)
            process.stdin.flush()
            while not isinstance(news, LoggedRun | str):
                news = pickle.load(process.stdout)
                if isinstance(news, Answer) or not self._is_cancelled:
                    self._on_news(news)
        if not (self._is_cancelled or isinstance(news, LoggedRun | str)):
            self._on_news("The process that works out the early answer did not finish")


def _main(parent: BinaryIO) -> None:
    def tell(news: News) -> None:
        with suppress(OSError):  # Training may have been killed.
            pickle.dump(news, parent)
            parent.flush()

    answer, upload_at_s, limit_s = pickle.load(sys.stdin.buffer)
    if assessment := answer.predict(read_trace([gzip.decompress(answer.files[TRACE_FILE])]), {}):
        answer.add_reports(assessment)
    with deferred():
        with suppress(OSError):  # The end of the fit tries again, and warns.
            answer.write()
        tell(answer)
    time.sleep(min(max(upload_at_s - time.time(), 0), UPLOAD_DELAY_S))
    try:
        # Importing MLflow and creating its store take seconds, and may be cut off at any point.
        uri = answer.manifest.destination.tracking_uri
        with_store(uri, lambda connection: connection.client, limit_s)
        with deferred([signal.SIGTERM]):
            tell(upload(answer.manifest, answer.files, answer.folder, limit_s))
    except OpTrackerError as error:
        tell(str(error))


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if hasattr(os, "nice"):
        os.nice(_NICENESS)
    _parent = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Nothing that a library prints may get into the pipe.
    _main(_parent)
