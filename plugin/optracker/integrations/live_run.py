"""A live run and what comes of it: the early answer, and the last. No fault gets past here."""

from collections.abc import Callable
from dataclasses import replace

import psutil
import torch

from optracker.analysis import Assessment
from optracker.errors import describe, forgiving, warn
from optracker.integrations.curves import Curves
from optracker.integrations.news import has_changed, named_ranks
from optracker.integrations.own_rank import OwnRank
from optracker.integrations.publishing import Publisher
from optracker.loops.follower import LiveFollower
from optracker.loops.rank_exchange import RankExchange
from optracker.loops.readings import Reading
from optracker.settings import Settings
from optracker.signals import deferred
from optracker.trace import Trace

_MOST_RANK_ANSWERS = 3
_OUT_OF_MEMORY = (
    'it ran out of memory. "optracker dry-run SCRIPT" needs none, and says where the job fits.'
)


class LiveRun:
    """The trace of a loop that is followed, and the publishing of it.

    Attributes:
        follower: None before the loop is followed, and once it has stopped.
        problem: Why steps are missing, or None if there is nothing to say.
        is_alone: Whether the loop is this process's own, even if there is a process group.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.follower: LiveFollower | None = None
        self.trace: Trace | None = None
        self.assessment: Assessment | None = None
        self.problem: str | None = None
        self.is_alone = False
        self.curves = Curves()
        self._publisher: Publisher | None = None
        self._own_rank = OwnRank()
        self._exchange: RankExchange | None = None
        self._next_look_step, self._rank_answers = 0, 0

    @deferred()
    def note_reading(self, reading: Reading) -> None:
        """Called on the training thread, at a bounded rate."""
        resident_bytes = 0 if reading.memory else psutil.Process().memory_info().rss
        self.curves.add(reading, resident_bytes)
        if self._exchange is None and not self.is_alone:
            self._exchange = RankExchange.of_process()
            self.is_alone = self._exchange is None
        if self._exchange is not None:
            self._own_rank.note_reading(reading, resident_bytes)
            self._exchange.post(self._own_rank.figures, self._own_rank.tracked_step)
            if reading.step >= self._next_look_step and self._rank_answers < _MOST_RANK_ANSWERS:
                self._next_look_step = 2 * reading.step
                self._answer_for_ranks()

    def take_trace(self) -> None:
        """Build the trace of the steps so far. The old one stays if only noise sets them apart."""
        if self.follower is not None:
            trace = self.follower.trace()
            self._post(trace)
            self._adopt(trace)

    @deferred()
    def stop(self, exception: BaseException | None = None) -> None:
        follower = self.follower
        if follower is None:
            if exception is not None and self.trace is None:
                self.problem = None  # training had not begun
            return
        trace, self._rank_answers = None, _MOST_RANK_ANSWERS  # The last answer follows anyway.
        try:
            trace = follower.finish()
            self.problem = follower.problem
            if trace is not None:
                self._post(trace)
        except Exception as error:
            self.problem = f"it could not be built ({describe(error)})."
        self.follower = None
        if self._exchange is not None:
            self._exchange.close()
        if trace is not None:
            self._adopt(trace)
        if self.trace is None and isinstance(exception, torch.OutOfMemoryError | MemoryError):
            self.problem = _OUT_OF_MEMORY

    def publish(self, new_publisher: Callable[[], Publisher], status: str) -> None:
        """Begin the early answer while the loop runs. Once it has stopped, only save the trace."""
        if self.trace is not None:
            self._publisher = self._publisher or new_publisher()
            if self.follower is not None:
                self._publisher.begin(self.trace)
                self.curves.save_to(self._publisher.curves_path)
            else:
                self._publisher.save(self.trace, status)
                self.curves.close(self._publisher.curves_path)

    def finish(self, status: str) -> None:
        if self.trace is not None and self._publisher is not None:
            self.assessment = self._publisher.finish(self.trace, status).assessment
        self._publisher = None  # it holds the Trainer

    def warn_of_problem(self) -> None:
        if self.problem is not None:
            outcome = "There is no trace" if self.trace is None else "Some steps are missing"
            warn(f"{outcome}: {self.problem}")
            self.problem = None

    def _post(self, trace: Trace) -> None:
        if self._exchange is not None:
            self._next_look_step = 0  # The other ranks' traces are being built just now.
            self._own_rank.note_trace(trace)
            self._exchange.post(self._own_rank.figures, self._own_rank.tracked_step)

    def _adopt(self, trace: Trace) -> None:
        trace = self._with_ranks(trace)
        if self.trace is None or has_changed(self.trace, trace):
            self.trace, self.assessment = trace, None

    def _with_ranks(self, trace: Trace) -> Trace:
        ranks = self._exchange.ranks() if self._exchange else None
        return replace(trace, facts=replace(trace.facts, ranks=ranks)) if ranks else trace

    def _answer_for_ranks(self) -> None:
        """Publishes the answer again if it should now name other ranks."""
        if self.trace is not None and self._publisher is not None:
            with forgiving("The answer was not brought up to date"):
                trace = self._with_ranks(self.trace)
                if named_ranks(trace.facts) != named_ranks(self.trace.facts):
                    self._rank_answers += 1
                    self.trace, self.assessment = trace, None
                    self._publisher.begin(trace)
