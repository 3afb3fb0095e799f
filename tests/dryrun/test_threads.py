"""After `dry_run` returns, and on other threads meanwhile, the process is as it was."""

import asyncio
import importlib
import inspect
import logging
import os
import signal
import sys
import tempfile
import threading
import time
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from disk import snapshot
from dry_models import Lit
from optracker import OpTrackerError, dry_run
from optracker.dryrun.patches import Patches, modules, names_in
from optracker.dryrun.shims.registry import SHIMS

pytestmark = pytest.mark.filterwarnings("ignore:::pytorch_lightning", "ignore:::lightning")


def dry_run_with(action):
    """A dry run that calls `action` once, as it builds its module."""

    def make_module():
        action()
        return Lit(nn.Linear(4, 4))

    return dry_run(make_module, lambda: torch.randn(2, 4))


def meanwhile(action):
    """The result of `action` on a thread of the user's, while a dry run is going on."""
    started, done = threading.Event(), threading.Event()

    def other_thread():
        started.wait(60)
        try:
            return action()
        finally:
            done.set()

    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(other_thread)
        dry_run_with(lambda: (started.set(), done.wait(120)))
        return result.result()


def every_callable():
    """Of every module and class in the process, by where it is."""
    classes, pending = {}, [object]
    while pending:
        found = [kind for kind in type.__subclasses__(pending.pop()) if id(kind) not in classes]
        classes.update({id(kind): kind for kind in found})
        pending += found
    return {
        (id(owner), name): (owner, name, value)
        for owner in (*modules(), *classes.values())
        for name, value in list(names_in(owner).items())
        if callable(value) or issubclass(type(value), property | classmethod)
    }


class Reached(BaseException):
    pass


def outcome_of(function):
    """Where a call goes: into whose code, or to which error. No Python original gets to run."""
    function = getattr(function, "__func__", function)

    def stop_outside_optracker(frame, event, _):
        if event == "call" and not frame.f_globals["__name__"].startswith("optracker."):
            raise Reached(frame.f_code)

    sys.setprofile(stop_outside_optracker)
    try:
        return function(no_such_argument=None)
    except (Reached, Exception) as error:
        return type(error), error.args
    finally:
        sys.setprofile(None)


def test_every_patched_name_is_the_original_to_other_threads_and_afterwards():
    for library in SHIMS:
        with suppress(ImportError):
            importlib.import_module(library)
    dry_run_with(list)  # what a first one imports is no patch
    before = every_callable()

    def patched():
        return [
            (owner, name, value, outcome_of(value))
            for key, (owner, name, value) in every_callable().items()
            if (before[key][2] is not value if key in before else hasattr(value, "__wrapped__"))
            and not isinstance(value, property)
            and not name.startswith("__wrapped")
        ]

    found = meanwhile(patched)

    after = every_callable()
    assert [now[:2] for key, now in before.items() if after.get(key, now)[2] is not now[2]] == []
    assert len(found) > 300
    for owner, name, kept, on_other_thread in found:
        original = inspect.getattr_static(owner, name)
        assert original is not kept
        assert on_other_thread == outcome_of(kept) == outcome_of(original), (owner, name)


def test_another_thread_saves_computes_compiles_and_logs_for_real(caplog):
    graphs = []

    def work():
        torch.save(torch.ones(3), "real.pt")
        torch.compile(lambda x: x + 1, backend=lambda g, _: graphs.append(g) or g)(torch.ones(1))
        logging.getLogger("pytorch_lightning.utilities.rank_zero").info("seen")
        return (
            torch.ones(1).is_cuda,
            torch.cuda.is_available(),
            tempfile.mkdtemp(),
            dict(os.environ),
        )

    with caplog.at_level(logging.INFO):
        logging.getLogger("pytorch_lightning").addHandler(caplog.handler)
        is_cuda, has_gpu, folder, environment = meanwhile(work)
        logging.getLogger("pytorch_lightning").removeHandler(caplog.handler)

    os.rmdir(folder)
    assert torch.load("real.pt").tolist() == [1, 1, 1]
    assert (is_cuda, has_gpu, environment) == (False, torch.cuda.is_available(), dict(os.environ))
    assert len(graphs) == 1
    assert set(caplog.messages) == {"seen"}


@pytest.fixture
def own_modules(monkeypatch):
    monkeypatch.syspath_prepend(os.getcwd())
    yield
    for name in ("late", "asking"):
        sys.modules.pop(name, None)


def test_a_module_first_imported_in_it_keeps_no_stub(own_modules):
    Path("late.py").write_text(
        "from os import remove\nfrom torch import Generator, save as store\n"
        "from torch.cuda import Event, FloatTensor\n"
        "class Seeded(Generator): pass\n"
        "def keep(x, path, save=store): save(x, path)\n"
    )

    dry_run_with(lambda: importlib.import_module("late"))

    late = sys.modules["late"]
    kept = late.remove, late.store, late.Generator, late.Event, late.FloatTensor
    real = os.remove, torch.save, torch.Generator, torch.cuda.Event, torch.cuda.FloatTensor
    assert list(map(id, kept)) == list(map(id, real))
    assert late.Seeded.__base__ is torch.Generator
    late.keep(7, "seven.pt")
    assert torch.load("seven.pt") == 7


def test_a_module_that_was_misled_as_it_was_imported_is_imported_anew(own_modules):
    Path("asking.py").write_text(
        "import torch\nGPU, X = torch.cuda.is_available(), torch.rand(10**6)"
    )
    Path("late.py").write_text("from asking import GPU, X")

    dry_run_with(lambda: importlib.import_module("late"))

    late = importlib.import_module("late")
    assert torch.cuda.is_available() == late.GPU
    assert 0.4 < late.X.mean() < 0.6


def test_work_for_an_older_pool_or_log_file_stays_in_the_sandbox():
    handler = logging.FileHandler("log.txt")
    logger = logging.getLogger("users")
    logger.addHandler(handler)
    filters, before = list(warnings.filters), snapshot()

    with ThreadPoolExecutor(1) as started, ThreadPoolExecutor(1) as idle:
        started.submit(list)

        def job():
            logger.warning("made up")
            logger.addHandler(logging.FileHandler("other.txt"))
            for pool in (started, idle):
                pool.submit(Path("saved").write_text, "made up").result()
            assert Path("saved").exists()

        trace = dry_run_with(job)

        assert snapshot() == before
        assert idle.submit(Path("saved").write_text, "real").result() == 4
    assert "saved" in trace.notes[0]
    assert (logger.handlers, warnings.filters) == ([handler], filters)
    logger.removeHandler(handler)
    handler.close()


def test_an_object_that_saves_when_it_is_deleted_does_so_in_the_sandbox():
    class Saving(Lit):
        def __del__(self):
            Path("results.json").write_text("made up")

    trace = dry_run(lambda: Saving(nn.Linear(4, 4)), lambda: torch.ones(2, 4))

    assert "results.json" in trace.notes[0]
    assert os.listdir() == []


def test_a_replacement_that_a_library_keeps_does_not_keep_the_model():
    """Lightning wraps `torch.compile` as it is imported, which may be during a dry run."""
    library, model = SimpleNamespace(compile=print), nn.Identity()
    with Patches() as patches:
        patches.answer(library, "compile")
        patches.answer(model, "forward")
        kept, alive = library.compile, weakref.ref(model)
    del model

    assert kept is not print and alive() is None


def test_the_job_takes_its_thread_for_the_main_one():
    handler = signal.getsignal(signal.SIGTERM)

    def job():
        signal.signal(signal.SIGTERM, print)
        assert signal.getsignal(signal.SIGTERM) is print
        assert threading.current_thread() is threading.main_thread()
        asyncio.run(asyncio.to_thread(Path("saved").touch))

    dry_run_with(job)

    assert (signal.getsignal(signal.SIGTERM), os.listdir()) == (handler, [])


def test_ctrl_c_unwinds_the_job_in_the_sandbox_and_leaves_no_scratch_folder(monkeypatch):
    os.mkdir("tmp")
    monkeypatch.setattr(tempfile, "tempdir", os.path.abspath("tmp"))
    before, unwound = signal.signal(signal.SIGINT, signal.default_int_handler), []

    def job():
        try:
            os.kill(os.getpid(), signal.SIGINT)
            for _ in range(6000):
                time.sleep(0.01)
        finally:
            unwound.append(Path("rescued.pt").write_text("made up"))

    with pytest.raises(KeyboardInterrupt):
        dry_run_with(job)

    signal.signal(signal.SIGINT, before)
    assert (unwound, os.listdir(), os.listdir("tmp")) == ([7], ["tmp"], [])
    assert dry_run_with(list).operations


def test_a_second_dry_run_at_once_is_refused():
    with pytest.raises(OpTrackerError, match="one at a time"):
        meanwhile(lambda: dry_run_with(list))
