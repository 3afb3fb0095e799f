"""`optracker run` of a loop that is not Lightning's."""

from collections.abc import Callable

from optracker.dryrun.threads import in_dry_run
from optracker.errors import forgiving
from optracker.integrations.live_run import LiveRun
from optracker.integrations.mlflow.manifest import RUNNING
from optracker.integrations.mlflow.runs import Destination
from optracker.integrations.publishing import Publisher, deferred_for_end
from optracker.integrations.scripts import factory
from optracker.integrations.scripts.launch import unmute_warnings
from optracker.loops.rank_exchange import is_one_of_several
from optracker.loops.torch_source import TorchHooksSource
from optracker.settings import Settings
from optracker.signals import deferred


class LiveLoop:
    """Follows the loop from now on. Only rank 0 writes, logs and warns.

    Args:
        is_first: False in a spawned process that counts only as a rank of a process group.
    """

    def __init__(
        self, settings: Settings, destination: Callable[[], Destination | None], is_first: bool
    ) -> None:
        self._run = LiveRun(settings)
        self._new_publisher = lambda: Publisher(settings, destination())
        self._source = TorchHooksSource(
            settings, self._answer, self._run.note_reading, self._is_wanted
        )
        self._is_open, self._is_first = True, is_first

    def finish(self, status: str) -> bool:
        """Whether the script trained at all. If Ctrl-C interrupts this, it may be called again."""
        run, source = self._run, self._source
        with deferred_for_end(status), forgiving("The results were not all delivered"):
            with deferred():
                if self._is_open:
                    self._is_open = False
                    source.end()
                    run.follower, run.problem = source.follower, source.problem
                    run.stop()
                    if source.detector.step and not source.rank:
                        run.warn_of_problem()
                        run.publish(self._new_publisher, status)
            run.finish(status)
        return bool(source.detector.step)

    def _is_wanted(self) -> bool:
        is_own = not (factory.has_fit or in_dry_run())
        is_wanted = is_own and (self._is_first or is_one_of_several())
        if is_wanted and not self._source.detector.step:
            unmute_warnings()
        return is_wanted

    def _answer(self) -> None:
        with deferred(), forgiving("There is no answer before the end of the script"):
            self._run.follower = self._source.follower
            self._run.take_trace()
            if not self._source.rank:
                self._run.publish(self._new_publisher, RUNNING)
