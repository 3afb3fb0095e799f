"""A script saves, resumes and prepares its data as usual, and no file of the user's changes."""

import http.server
import os
import runpy
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path
from textwrap import dedent

import pytest

from disk import snapshot
from dry_scripts import calls, dry_run_script, write
from optracker import OpTrackerError
from optracker.dryrun.guard import landlock

SETUP = """
    import glob, io, json, os, pickle, shutil, subprocess
    from pathlib import Path
    model = nn.Linear(8, 2)
    optimizer = torch.optim.AdamW(model.parameters())
    def step():
        optimizer.zero_grad()
        model(torch.randn(4, 8)).sum().backward()
        optimizer.step()
"""
TRAIN = "for _ in range(3): step()\n"

needs_landlock = pytest.mark.skipif(not landlock.version(), reason="needs Linux's Landlock")


def harmless(*parts):
    """The trace of a script, whose dry run must leave its folder as it was."""
    script = write(SETUP, *parts)
    before = snapshot()
    try:
        return dry_run_script(script)[0]
    finally:
        assert snapshot() == before


@pytest.mark.parametrize(
    ("save", "load"),
    [
        ("torch.save(state, 'tmp')", "torch.load(path)"),
        ("with open('tmp', 'wb') as f: torch.save(state, f)", "torch.load(open(path, 'rb'))"),
        (
            "torch.save(state, buffer := io.BytesIO()); Path('tmp').write_bytes(buffer.getvalue())",
            "torch.load(io.BytesIO(Path(path).read_bytes()))",
        ),
        ("Path('tmp').write_bytes(pickle.dumps(state))", "pickle.loads(Path(path).read_bytes())"),
    ],
)
def test_resuming_a_safe_save_and_a_rotation(save, load, capsys):
    job = f"""
        def resume(path):
            state = {load}
            model.load_state_dict(state["model"])
            optimizer.load_state_dict(state["optimizer"])
            return state["number"]

        old = sorted(glob.glob("step-*.pt"))
        number = resume(old[-1]) + 1 if old else 0
        step()
        state = dict(model=model.state_dict(), optimizer=optimizer.state_dict(), number=number)
        {save}
        os.replace("tmp", f"step-{{number}}.pt")
        for path in old:
            os.remove(path)
        (path,) = glob.glob("step-*.pt")
        print(path, resume(path), int(optimizer.state[model.weight]["step"]))
    """
    runpy.run_path(write(SETUP, job, TRAIN))

    trace = harmless(job, TRAIN)

    assert capsys.readouterr().out == "step-0.pt 0 1\nstep-1.pt 1 2\n"
    assert trace.notes[0].endswith("step-1.pt) and deleted or renamed (step-0.pt).")


def test_training_goes_on_when_a_saves_garbage_is_collected():
    save = "import gc\nstep()\ntorch.save(optimizer.state_dict(), 'adam.pt')\ngc.collect()\n"

    assert len(calls(harmless(save, TRAIN), "aten::linear")) == 1


def test_a_checkpoint_of_any_size_is_small_and_its_weights_stay_unknown(capsys):
    harmless(
        """
        from safetensors.torch import load_file, load_model, save_file, save_model
        large = nn.Sequential(nn.Linear(2**17, 2**17), nn.Linear(2**17, 2**17))
        torch.save(large, "whole.pt")
        assert isinstance(torch.load("whole.pt", weights_only=False)[0].weight, nn.Parameter)
        save_model(large, "model.safetensors")
        load_model(large, "model.safetensors")
        scores = large(torch.ones(2**17))
        save_file({"scores": scores, "labels": torch.arange(3)}, "cache", {"a": "b"})
        cache = load_file("cache")
        print(cache["scores"].shape, cache["scores"].sum().item(), cache["labels"].tolist())
        assert sum(map(os.path.getsize, ["whole.pt", "model.safetensors", "cache"])) < 10_000
        """,
        TRAIN,
    )

    assert capsys.readouterr().out == "torch.Size([131072]) ? [0, 1, 2]\n"


PREPARATIONS = {
    "numpy": """
        import numpy as np
        np.savez("data/all.npz", x=np.arange(3))
        mapped = np.lib.format.open_memmap("data/x.npy", "w+", "int64", (3,))
        mapped[:] = np.load("data/all.npz")["x"]
        mapped.flush()
        found = np.load("data/x.npy", mmap_mode="r").tolist()
    """,
    "pandas": """
        import pandas as pd, pyarrow.parquet as pq
        pd.DataFrame({"x": range(3)}).to_parquet("data/x.parquet")
        pq.write_table(pq.read_table("data/x.parquet"), "data/y.parquet")
        pd.read_parquet("data/y.parquet").to_feather("data/x.feather")
        pd.read_feather("data/x.feather").to_csv("data/x.csv.gz")
        found = pd.read_csv("data/x.csv.gz")["x"].tolist()
    """,
    "h5py": """
        import h5py
        with h5py.File("data/x.h5", "w") as file:
            file["x"] = [0, 1, 2]
        with h5py.File("data/x.h5") as file:
            found = file["x"][:].tolist()
    """,
    "datasets": """
        import datasets
        Path("data/x.jsonl").write_text("".join(f'{{"n": {n}}}\\n' for n in (1, 2, 3)))
        data = datasets.load_dataset("json", data_files="data/x.jsonl", cache_dir="data/cache")
        data.map(lambda row: {"x": row["n"] - 1}, num_proc=2).save_to_disk("data/prepared")
        found = list(datasets.load_from_disk("data/prepared")["train"]["x"])
    """,
    "tokenizers": """
        from tokenizers import Tokenizer, models, pre_tokenizers
        from transformers import AutoTokenizer, PreTrainedTokenizerFast
        words = Tokenizer(models.WordLevel({"a": 0, "b": 1, "c": 2}, "a"))
        words.pre_tokenizer = pre_tokenizers.Whitespace()
        PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained("data/words")
        found = AutoTokenizer.from_pretrained("data/words")("a b c")["input_ids"]
    """,
}


@pytest.mark.parametrize("library", PREPARATIONS)
def test_a_data_set_that_the_script_prepares(library, capsys):
    Path("data").mkdir()

    trace = harmless(PREPARATIONS[library], "print(found)\n", TRAIN)

    assert capsys.readouterr().out == "[0, 1, 2]\n"
    assert trace.notes[0].startswith("Discarded: the files that the job wrote")


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_sqlite_changes_a_copy(journal, capsys):
    with closing(sqlite3.connect("results.db")) as database, database:
        database.execute(f"pragma journal_mode={journal}")
        database.execute("create table scores as select 5 as x")

    harmless(
        """
        import sqlite3
        def scores():
            database = sqlite3.connect("file:results.db?mode=ro", uri=True)
            return database.execute("select * from scores")
        print(scores().fetchall())
        with sqlite3.connect(Path("results.db")) as database:
            database.execute("update scores set x = 1")
        print(scores().fetchall())
        """,
        TRAIN,
    )

    assert capsys.readouterr().out == "[(5,)]\n[(1,)]\n"


def test_a_large_memory_map_is_not_copied(capsys):
    with open("tokens.bin", "wb") as file:
        file.truncate(2**29)
    job = "import numpy\nx = numpy.memmap('tokens.bin')\nx[0] = 7\nprint(x[:2])\n"

    trace, _ = dry_run_script(write(SETUP, job, TRAIN))

    with open("tokens.bin", "rb") as file:
        assert (file.read(1), capsys.readouterr().out, trace.notes) == (b"\0", "[7 0]\n", ())


def test_the_frameworks_own_saving():
    pytest.importorskip("accelerate.utils.other")  # so that it holds the real `save_file`
    Path("llama").mkdir()
    Path("llama/config.json").write_text(
        '{"model_type": "llama", "hidden_size": 512, "intermediate_size": 512, "vocab_size": 999,'
        '"num_hidden_layers": 1, "num_attention_heads": 2, "tie_word_embeddings": true}'
    )

    harmless(
        """
        import accelerate, lightning, peft, transformers
        decoder = transformers.AutoModelForCausalLM.from_pretrained("llama")
        decoder.save_pretrained("partial")
        os.rename("partial", "saved")
        decoder = transformers.AutoModelForCausalLM.from_pretrained("saved")
        transformers.Trainer(decoder, transformers.TrainingArguments("out")).save_model()
        assert os.path.isfile("out/model.safetensors")
        peft.get_peft_model(decoder, peft.LoraConfig()).save_pretrained("adapter")
        assert os.path.isfile("adapter/adapter_model.safetensors")
        accelerator = accelerate.Accelerator()
        accelerator.prepare(decoder, model, optimizer)
        step()
        accelerator.save(model.state_dict(), "plain", safe_serialization=True)
        accelerator.save_state("state")
        accelerator.save_model(decoder, "state/final")
        shutil.rmtree("state")
        fabric = lightning.Fabric()
        fabric.save("fabric.tmp", {"model": model, "epoch": 3})
        os.replace("fabric.tmp", "fabric.pt")
        assert fabric.load("fabric.pt", {"model": model}) == {"epoch": 3}
        """,
        TRAIN,
    )


@needs_landlock
@pytest.mark.parametrize(
    "harm",
    [
        "import pyarrow as pa, pyarrow.csv; pa.csv.write_csv(pa.table({'x': [1]}), 'results.csv')",
        "import sqlite3; sqlite3.connect('').execute(\"attach 'results.db' as other\")",
        "subprocess.run(['rm', 'results.csv'], check=True)",
        "subprocess.check_call('echo 1 > results.csv', shell=True)",
    ],
)
def test_compiled_code_and_other_programs_are_refused_by_name(harm):
    Path("results.csv").write_text("real")

    with pytest.raises(OpTrackerError, match=r"(?s)results\.(csv|db).*only temporary files"):
        harmless(harm, "\n", TRAIN)


@needs_landlock
def test_a_program_that_fails_unchecked_is_named_and_temporary_files_work(capfd):
    Path("results.csv").write_text("real")
    programs = """
        import tempfile
        os.system("export HF_TOKEN=letmein99; truncate -s 0 results.csv; mv results.csv old.csv")
        folder = tempfile.mkdtemp()
        subprocess.run(f"cp results.csv {folder} && mktemp > /dev/null", shell=True, check=True)
        os.rename(f"{folder}/results.csv", "copy.csv")
        print(Path("copy.csv").read_text())
    """

    trace = harmless(programs, TRAIN)

    assert 'mv results.csv old.csv" failed' in trace.notes[1]
    assert "letmein" not in trace.notes[1]
    assert capfd.readouterr().out == "real\n"


def test_a_system_without_landlock_is_told_before_the_script_starts(monkeypatch, capsys):
    monkeypatch.setattr(landlock, "version", lambda: 0)

    with pytest.warns(UserWarning, match="cannot stop other programs") as told:
        monkeypatch.setattr(sys, "told", told, raising=False)
        harmless("print(len(sys.told))\n", TRAIN)

    assert capsys.readouterr().out == "1\n"


@pytest.mark.parametrize(
    "name", ["tempfile._sanitize_params", "safetensors.safe_open", "mlflow.log_metric"]
)
def test_a_guard_that_cannot_be_installed_stops_the_dry_run(name, monkeypatch):
    pytest.importorskip(library := name.partition(".")[0])
    if library == "tempfile":  # the sandbox itself needs it, until it has its folder
        monkeypatch.setattr(landlock, "confine_this_thread", lambda _: monkeypatch.delattr(name))
    else:
        monkeypatch.delattr(name)

    with pytest.raises(OpTrackerError, match=f"needs {name}"):
        harmless("raise AssertionError('the script has started')")


@pytest.mark.slow
def test_cleanup_after_the_traced_step_does_no_harm_in_the_real_command(tmp_path):
    for name in ("best.pt", "log.txt", "results.json"):
        Path(name).write_text("real")
    Path("helper.py").write_text("")
    Path("tmp").mkdir()
    script = write(
        SETUP,
        """
        import atexit, helper, logging, signal, threading, time, weakref
        logging.basicConfig(filename="log.txt", filemode="w", level="DEBUG")
        atexit.register(torch.save, model.state_dict(), "best.pt")
        weakref.finalize(torch, os.remove, "best.pt")
        signal.signal(signal.SIGTERM, lambda *_: os.remove("best.pt"))

        class Results:
            def __del__(self, open=open):
                open("results.json", "w").close()

        helper.results, json.results = Results(), Results()

        def save_for_ever():
            while True:
                Path("best.pt").write_text("made up")
                time.sleep(0.01)

        threading.Thread(target=save_for_ever, daemon=False).start()
        try:
            while True:
                step()
        finally:
            shutil.rmtree(".", ignore_errors=True)
            sys.exit(model.weight.tolist())
        """,
    )
    before = snapshot()
    ours = [f"optracker.output_dir={tmp_path}-ours", "logger.tracking_uri=nowhere://"]

    done = subprocess.run(
        [sys.executable, "-m", "optracker", "dry-run", *ours, script],
        capture_output=True,
        text=True,
        env=os.environ | {"TMPDIR": str(tmp_path / "tmp")},
        timeout=300,
    )

    assert done.returncode == 0, done.stderr
    assert "Discarded: the files that the job" in done.stdout
    assert snapshot() | {"./tmp": None} == before | {"./tmp": None}


def test_a_hook_on_exception_saves_nothing():
    Path("last.ckpt").write_text("real")

    trace = harmless(
        """
        import lightning as L

        class Model(L.LightningModule):
            def training_step(self, batch):
                return self.net(batch).sum()
            def configure_optimizers(self):
                return optimizer

        class Rescue(L.Callback):
            def on_exception(self, trainer, *_):
                trainer.save_checkpoint("last.tmp")
                os.replace("last.tmp", "last.ckpt")

        (module := Model()).net = model
        L.Trainer(callbacks=[Rescue()]).fit(module, DataLoader(torch.ones(99, 8)))
        """
    )

    assert calls(trace, "aten::linear")
    assert "last.ckpt" in trace.notes[0]


@pytest.fixture
def hub():
    """The address of a server that has any file."""

    class AnyFile(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200)
            for header in {"X-Repo-Commit": "c" * 40, "ETag": '"e"', "Content-Length": 2}.items():
                self.send_header(*header)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(b"{}")

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), AnyFile) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_the_hubs_caches_keep_downloads_and_nothing_else(hub, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", os.path.abspath("torch"))
    os.makedirs("torch/hub")
    Path("torch/hub/mine.pt").write_text("real")
    job = f"""
        from huggingface_hub import hf_hub_download
        options = dict(endpoint="{hub}", cache_dir="hf")
        Path(hf_hub_download("a/b", "config.json", **options)).write_text("made up")
        assert Path(hf_hub_download("a/b", "config.json", local_dir="copy", **options)).exists()
        for path in ("torch/hub/labels.json", "torch/hub/mine.pt", "data.json"):
            torch.hub.download_url_to_file("{hub}/file", path, progress=False)
            assert Path(path).read_text() == "{{}}"
        shutil.rmtree("torch")
    """

    dry_run_script(write(SETUP, dedent(job), TRAIN))

    assert sorted(os.listdir()) == ["hf", "torch", "train.py"]
    assert Path(f"hf/models--a--b/snapshots/{'c' * 40}/config.json").read_text() == "{}"
    kept = {path.name: path.read_text() for path in Path("torch/hub").iterdir()}
    assert kept == {"labels.json": "{}", "mine.pt": "real"}
