"""Databricks, through MLflow's own client and a mock workspace on loopback."""

import http.server
import json
import threading
import uuid
from pathlib import Path

import pytest

from lightning_jobs import FILES, fit, our_warnings
from optracker import OpTrackerCallback


class Workspace(http.server.BaseHTTPRequestHandler):
    """Has one run, and refuses an experiment whose name is no absolute path."""

    def do_GET(self):
        server, route = self.server, self.path.partition("?")[0]
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        info = {
            "run_id": server.run_id,
            "experiment_id": "7",
            "artifact_uri": server.files.as_uri(),
        }
        status, answer = 200, {"run": {"info": info | {"lifecycle_stage": "active"}}}
        if route.endswith("/Me") and server.user:
            answer = {"userName": server.user}
        elif route.endswith("experiments/create") and body["name"].startswith("/"):
            server.experiments.append(body["name"])
            answer = {"experiment_id": "7"}
        elif "/runs/" not in route:
            status, answer = 404, {"error_code": "RESOURCE_DOES_NOT_EXIST", "message": "None."}
        content = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_GET

    def log_message(self, *arguments):
        pass


@pytest.mark.parametrize(
    ("uri", "user", "experiment"),
    [
        ("databricks", "me@example.com", "/Users/me@example.com/optracker"),
        ("databricks://team", None, "/Shared/optracker"),
    ],
)
def test_the_experiment_is_a_path_and_the_link_is_the_workspaces(
    uri, user, experiment, tmp_path, monkeypatch, capsys
):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Workspace) as server:
        server.user, server.experiments, server.files = user, [], tmp_path / "files"
        server.run_id = uuid.uuid4().hex
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        host, profile = f"http://127.0.0.1:{server.server_port}", uri[13:] or "DEFAULT"
        Path("config").write_text(
            f"[{profile}]\nhost = {host}/\ntoken = made-up\nauth_type = pat\n"
        )
        for name in ("HOST", "TOKEN", "CONFIG_PROFILE"):
            monkeypatch.delenv(f"DATABRICKS_{name}", raising=False)
        monkeypatch.setenv("DATABRICKS_CONFIG_FILE", str(tmp_path / "config"))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
        with our_warnings() as messages:
            fit([OpTrackerCallback(1, targets=[])], max_steps=2)
        server.shutdown()

    assert (messages, server.experiments) == ([], [experiment])
    assert capsys.readouterr().out.endswith(
        f"MLflow: {host}/ml/experiments/7/runs/{server.run_id}\n"
    )
    assert {path.name for path in server.files.iterdir()} >= FILES
