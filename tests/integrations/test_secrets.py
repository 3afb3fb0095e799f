"""Tokens and passwords stay out of all that we log, write, print or start. All here are made up."""

import sys
from pathlib import Path

import pytest

from lightning_jobs import broken_server, fit, our_warnings, runs
from lightning_jobs import store as store
from optracker import OpTrackerCallback, OpTrackerError
from optracker.cli import main
from optracker.errors import redaction
from optracker.errors.redaction import public_uri, redact, redact_config, redact_override
from optracker.settings import Settings

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _nothing_remembered(monkeypatch):
    monkeypatch.setattr(redaction, "_remembered", {})


@pytest.mark.parametrize(
    ("uri", "public"),
    [
        *(
            (f"{scheme}://bob:{password}@host:5/db", f"{scheme}://host:5/db")
            for scheme in ("postgresql+psycopg2", "https")
            for password in (
                "pw",
                "a/b",
                "a@b",
                "a:b",
                "a#b",
                "a?b",
                "a@b/c:d",
                "12/3",
                "a?b=c",
                "a b",
            )
        ),
        ("https://t0ken@host/", "https://host/"),
        ("mysql://host/db?password=a@b&c&charset=utf8", "mysql://host/db?charset=utf8"),
        (
            "postgresql://host:5/db?sslmode=require&sslpassword=a#b",
            "postgresql://host:5/db?sslmode=require",
        ),
        ("postgresql://bob:pw@host/db?options=a@b", "postgresql://host/db?options=a@b"),
        ("mssql+pyodbc:///?odbc_connect=UID%3Dme%3BPWD%3Dpw", "mssql+pyodbc:///"),
        ("mssql+pyodbc:///?odbc_connect=UID=me;PWD=pw", "mssql+pyodbc:///"),
        ("https://host/x?sv=1&sig=abc", "https://host/x?sv=1"),
        *(
            (same, same)
            for same in (
                "sqlite:////me@work/m.db?timeout=1",
                "hf://data/set@main",
                "databricks://a:b",
            )
        ),
    ],
)
def test_a_uri_loses_its_credentials_and_nothing_else(uri, public):
    assert public_uri(uri) == public
    assert redact_override(f"+db.url='{uri}'") == f"+db.url='{public}'"


@pytest.mark.parametrize(
    "override",
    [
        *(
            f"{key}=LEAK"
            for key in (
                "+hub.token",
                "apiKey",
                "db.PASSWORD",
                "wandb.key",
                "db_pass",
                "clientSecret",
                "AWS_SECRET_ACCESS_KEY",
                "credentials.user",
                "hftoken",
                "headers.Authorization",
            )
        ),
        "password='a LEAK'",
        "api_keys=[a,LEAK]",
        "db={user:me,password:LEAK}",
        "db={user: me, inner: [{accessToken: 'a LEAK'}]}",
        "urls=[https://a:LEAK@x,https://b:LEAK@y]",
        "dsn='host=x password=LEAK port=1'",
        "dsn='Server=x;Pwd=LEAK;'",
        "flags='--api-key LEAK'",
        "hub.token:LEAK",
        "note=hf_" + "LEAK" * 8,
        "note=ghp_" + "LEAK" * 9,
        "note=sk-" + "LEAK" * 9,
        "note='Bearer LEAKLEAK'",
    ],
)
def test_a_secret_in_an_override_is_hidden(override):
    assert "LEAK" not in redact_override(override)


@pytest.mark.parametrize(
    "override",
    [
        "tokenizer=gpt2",
        "max_tokens=512",
        "model.pad_token_id=0",
        "key_dim=64",
        "eos_token=</s>",
        "padToken=PAD",
        "sort_key=length",
        "use_auth_token=true",
        "author=me",
        "model.token.dim=8",
        "token=${oc.env:HF_TOKEN}",
        "password_file=a.txt",
        "run=task-specific-learning-rates-for-all",
        "mail=me@example.com",
        "data=s3://bucket/a",
        "steps=[3, 4]",
        "first_pass=greedy",
    ],
)
def test_an_innocent_override_stays(override):
    assert redact_override(override) == override


def test_a_config_is_hidden_at_any_depth(monkeypatch):
    monkeypatch.setenv("MY_API_TOKEN", "from-the-environment")
    config = {
        "a": [{"apiKey": 1234, "n": 1}],
        "secrets": {"x": "y"},
        "note": "from-the-environment",
    }
    assert redact_config(config) == {
        "a": [{"apiKey": "***", "n": 1}],
        "secrets": {"x": "***"},
        "note": "***",
    }
    assert redact("model.token: expected int") == "model.token: expected int"


@pytest.mark.parametrize(
    "arguments",
    [
        ["train", "+db.password=[a LEAK"],
        ["train", "+db.password=a,LEAK"],
        ["train", "logger.tracking_uri=mysql://me:a(LEAK@host/db"],
        ["run", "hub.token=a LEAK", "job.py"],
    ],
)
def test_an_error_does_not_echo_a_secret(arguments, capsys):
    assert main(arguments) == 2
    assert "LEAK" not in capsys.readouterr().err


def test_an_error_in_the_variable_does_not_echo_a_secret():
    with pytest.raises(OpTrackerError, match="malformed") as raised:
        Settings().with_overrides("hub.token=[" + "LEAK " * 30)
    assert "LEAK" not in str(raised.value)


MODEL = """
import sys
from optracker.integrations.demo import GPT

class Mine(GPT):
    def __init__(self, hub, token, note, max_tokens):
        super().__init__(width=16, layers=1, vocabulary_size=32, batch_size=2)
        self.save_hyperparameters()
        assert token.startswith("LEAK") and hub["apiKey"] == note == "LEAK-of-the-environment"
        print("DDP would run", sys.argv)
"""


def test_a_sweep_of_the_train_command_leaves_no_secret_anywhere(store, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("PLAIN", "LEAK-of-the-environment")
    Path("secret_model.py").write_text(MODEL)
    Path("configs/model").mkdir(parents=True)
    Path("configs/model/mine.yaml").write_text(
        "_target_: secret_model.Mine\nmax_tokens: 7\nnote: ${.hub.apiKey}\n"
        "hub: {apiKey: '${oc.env:PLAIN}', mirrors: [{password: LEAK3}]}\n"
    )
    command = ["train", "--config-dir", "configs", "model=mine", "trainer.max_steps=2"]
    assert main([*command, "-m", "model.token=LEAK1,LEAK2", "optracker.targets=[]"]) == 0
    assert main([*command, "model.token=LEAK1", "--cfg", "job"]) == 0

    assert [run.data.params["config/model/max_tokens"] for run in runs(store)] == ["7", "7"]
    assert "LEAK" not in "".join(capsys.readouterr())
    written = [
        p for p in Path().rglob("*") if p.is_file() and not {"configs", "__pycache__"} & {*p.parts}
    ]
    assert {"multirun.yaml", "overrides.yaml", "mlflow.json"} <= {path.name for path in written}
    assert [p.name for p in written if b"LEAK" in p.read_bytes()] == ["secret_model.py"]


def test_a_sweeps_job_has_no_secret_on_its_command_line(capfd):
    Path("job.py").write_text(
        "import psutil, sys; print(psutil.Process().cmdline(), len(sys.argv))"
    )
    assert main(["run", "-m", "logger.tracking_uri=mysql://me:LEAK@db/x", "job.py", "LEAK"]) == 0
    printed = "".join(capfd.readouterr())
    assert "'optracker.cli.job'] 2" in printed and "LEAK" not in printed


def test_an_upload_without_the_password_says_what_to_do(store, capsys, monkeypatch):
    with broken_server("refusing") as address, our_warnings() as messages:
        with monkeypatch.context() as patch:
            patch.setenv("MLFLOW_TRACKING_URI", address.replace("//", "//me:LEAK@1@"))
            fit([OpTrackerCallback(1, targets=[], output_dir="out")], max_steps=2)
        assert main(["upload", "out"]) == 2
    error = capsys.readouterr().err
    assert all("set MLFLOW_TRACKING_URI to the whole URI" in text for text in (error, *messages))
    assert "LEAK" not in error + messages[0] + Path("out/mlflow.json").read_text()
