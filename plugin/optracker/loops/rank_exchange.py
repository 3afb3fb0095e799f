"""Brings each rank's figures to rank 0 through the job's key-value store, without a collective.

A thread does this over a connection of its own. torch's client holds a lock during each call, so a
call of ours on the job's connection could hold up the job's. No reference to the job's store is
kept, since that would keep its server and its old keys alive for the next process group.
"""

import json
import os
import selectors
import socket
import threading
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch

from optracker.trace.timings import Rank, StepPart

distributed: Any = torch.distributed  # Its stores are untyped, and some builds lack them.

CLOSING_LIMIT_S = 3.0
"""How long rank 0 waits at its end for the other ranks' last reports."""

_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 0.02, 1.0
_CONNECTING_LIMIT_S = 10.0
_LAST = b"!"  # A rank's last report begins with this.


class RankExchange:
    """The training thread never waits for the store, except for a bounded time in `close`."""

    def __init__(self, host: str, port: int) -> None:
        self.rank, self._size = distributed.get_rank(), distributed.get_world_size()
        self._address = host, port
        self._own: tuple[Rank, int | None] = Rank(self.rank), None
        self._reports: list[bytes] = []  # These are of the ranks from 1 on, as rank 0 last read.
        self._is_closing = self._has_asked_all = False
        self._pause_s = _SHORTEST_PAUSE_S
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._run, name="optracker-ranks", daemon=True)
        self._thread.start()

    @classmethod
    def of_process(cls) -> "RankExchange | None":
        """None unless several processes have met through a TCP store, as every launcher's do."""
        if not is_one_of_several():
            return None
        store = distributed.distributed_c10d._get_default_store()
        while isinstance(store, distributed.PrefixStore):
            store = store.underlying_store
        return cls(store.host, store.port) if isinstance(store, distributed.TCPStore) else None

    def post(self, own: Rank, tracked_step: int | None = None) -> None:
        """Computing times are compared only if their last tracked steps are the same."""
        self._own = own._replace(rank=self.rank), tracked_step
        self._wake.set()

    def close(self) -> None:
        self._is_closing = True
        self._wake.set()
        self._thread.join(CLOSING_LIMIT_S + _LONGEST_PAUSE_S)

    def ranks(self) -> tuple[Rank, ...] | None:
        """The figures that have come, or None if no other rank's have.

        Ranks report at different moments. So each counts as level with rank 0, unless it failed to
        answer at the end.
        """
        (own, tracked_step), reports = self._own, self._reports
        if not any(map(bytes.strip, reports)):
            return None
        ranks, level = [own], own.last_step or 0
        for number, report in enumerate(reports, 1):
            is_silent = self._has_asked_all and not report.startswith(_LAST)
            if report.strip():
                rank = _decoded(report, tracked_step)
                last_step = min(rank.last_step or 0, level - 1) if is_silent else level
                ranks.append(rank._replace(last_step=last_step))
            elif is_silent:
                ranks.append(Rank(number))
        return tuple(ranks)

    def _run(self) -> None:
        # torch prints a C++ stack when a call fails. An idle connection tells us beforehand that
        # the server has gone.
        with (
            suppress(OSError, RuntimeError),
            socket.create_connection(self._address, _CONNECTING_LIMIT_S) as self._idle,
        ):
            limit = timedelta(seconds=_CONNECTING_LIMIT_S)
            client = distributed.TCPStore(*self._address, timeout=limit, wait_for_workers=False)
            # The store outlives a fit, and torchrun's outlives a restart.
            prefix = f"optracker/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
            fit = client.add(f"{prefix}/fits/{self.rank}", 1)
            store = distributed.PrefixStore(f"{prefix}/{fit}", client)
            self._report(store) if self.rank else self._gather(store)

    def _report(self, store: Any) -> None:
        sent, is_last, ask_at_s = None, False, time.monotonic() + _LONGEST_PAUSE_S
        while not is_last and self._is_served():
            is_last = self._is_closing or not distributed.is_initialized()
            # Unlike a write, a read fails aloud if the server goes meanwhile. So reads are rare.
            if not is_last and time.monotonic() >= ask_at_s:
                is_last, ask_at_s = store.check(["end"]), time.monotonic() + _LONGEST_PAUSE_S
            if is_last or sent is not self._own:
                sent = self._own
                store.set(str(self.rank), (_LAST.decode() if is_last else "") + json.dumps(sent))
            if not is_last:
                self._pause()

    def _gather(self, store: Any) -> None:
        keys = list(map(str, range(1, self._size)))
        for key in keys:
            store.append(key, " ")  # A read of a key that does not exist would wait for it.
        give_up_s = None
        while self._is_served() and distributed.is_initialized():
            if self._is_closing and give_up_s is None:
                give_up_s = time.monotonic() + CLOSING_LIMIT_S
                store.set("end", "")
            is_late = give_up_s is not None and time.monotonic() > give_up_s
            self._reports = store.multi_get(keys)
            if give_up_s is None:
                self._pause()
            elif is_late or all(report.startswith(_LAST) for report in self._reports):
                self._has_asked_all = True
                return
            else:
                time.sleep(_SHORTEST_PAUSE_S)

    def _pause(self) -> None:
        """The ranks have news at about the same steps, so pauses are short after this rank's."""
        has_news = self._wake.wait(self._pause_s)
        self._wake.clear()
        self._pause_s = _SHORTEST_PAUSE_S if has_news else min(2 * self._pause_s, _LONGEST_PAUSE_S)

    def _is_served(self) -> bool:
        with selectors.DefaultSelector() as selector:
            selector.register(self._idle, selectors.EVENT_READ)
            return not selector.select(0)


def is_one_of_several() -> bool:
    """Whether this process is in a process group with others."""
    is_in_group = distributed.is_available() and distributed.is_initialized()
    return bool(is_in_group and distributed.get_world_size() > 1)


def _decoded(report: bytes, tracked_step: int | None) -> Rank:
    figures, its_step = json.loads(report.removeprefix(_LAST))
    rank = Rank(*figures)
    if its_step != tracked_step:
        rank = rank._replace(computing_ms=None)
    return rank._replace(host_work=StepPart(*rank.host_work) if rank.host_work else None)
