"""An environment's secrets go only to the server that they are for, and into no message."""

import base64
import http.server
import threading

import pytest

from rljax import UsageError, envs
from rljax.envs._calling import call_blocking

TASKSET = """
import verifiers.v1 as vf

class Words(vf.Taskset[vf.Task, vf.TasksetConfig]):
    def load(self):
        return [vf.Task(vf.TaskData(idx=0, prompt="Speak."))]

__all__ = ["Words"]
"""


def test_openenv_sends_a_password_and_never_shows_it(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    logins = {}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            logins[self.path] = self.headers["Authorization"]
            self.send_response(200 if self.path == "/schema" else 404)
            self.end_headers()
            self.wfile.write(b'{"action": {}}')

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://me:hunter2@127.0.0.1:{server.server_port}"
        env = envs.OpenEnv(address)
        with pytest.raises(ConnectionError) as no_session:
            call_blocking(env.reset, {}, 0)
        with pytest.raises(UsageError, match="No OpenEnv server answers") as no_schema:
            envs.OpenEnv(f"{address}/elsewhere")
        server.shutdown()
    assert logins["/schema"] == logins["/ws"] == "Basic " + base64.b64encode(b"me:hunter2").decode()
    assert "hunter2" not in f"{env!r} {no_session.value} {no_schema.value} {no_schema.value.__cause__}"


def test_verifiers_sends_primes_key_to_no_other_server(tmp_path, monkeypatch):
    from verifiers.v1.configs.client import resolve_api_key
    from verifiers.v1.utils import loaders

    from rljax.envs.adapters import _verifiers

    (tmp_path / "secret_words.py").write_text(TASKSET)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PRIME_API_KEY", "primes")
    monkeypatch.setenv("OWN_KEY", "own")
    monkeypatch.setattr(loaders, "load_environment", lambda config: config)
    elsewhere = {"base_url": "http://127.0.0.1:1/v1"}
    servers = {"prime": {}, "other": elsewhere, "named": elsewhere | {"api_key_var": "OWN_KEY"}}
    settings = {
        "agent": {"harness": {"id": "null"}, "client": {"type": "eval"} | elsewhere},
        "taskset": {"task": {"judges": [{"id": "reference", "name": name} | x for name, x in servers.items()]}},
    }
    config = _verifiers._load_taskset("secret-words", settings)
    assert list(map(resolve_api_key, config.taskset.task.judges)) == ["primes", "EMPTY", "own"]
    assert resolve_api_key(config.agent.client) == "EMPTY"
