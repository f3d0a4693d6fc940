"""What `plan` says of a hub id. The hub is a server of the test's own."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.launch.commands import run
from vllm_ds4_overlay.checkpoint.source import find_config
from vllm_ds4_overlay.models import RELEASES
from vllm_ds4_overlay.models.deepseek_v4.releases import FLASH_0731

CONFIG = json.dumps(RELEASES[FLASH_0731]).encode()
# The hub's client waits between its retries.
NO_WAITING = "import time; time.sleep = lambda _: None\n"


def plan(folder, **env):
    (folder / "sitecustomize.py").write_text(NO_WAITING)
    env |= {"HF_HOME": str(folder), "HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONPATH": str(folder)}
    done = run("plan", "someone/model", "--tp", 3, "--gpu-memory", "96GiB", **env)
    assert done.returncode == 2, "1 would mean that the model does not fit"
    return done.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("head", "get", "said"),
    [
        (429, 429, "busy or down (HTTP 429)"),
        (200, 503, "busy or down (HTTP 503)"),
        (404, 404, "Check the name"),
        (200, 200, "the download of its config.json failed"),
    ],
)
def test_a_fault_of_the_hub_is_told_from_a_wrong_name(tmp_path, head, get, said):
    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self, status=head):
            self.send_response(status)
            self.send_header("Content-Length", "1000" if status == 200 else "0")
            self.send_header("ETag", '"1"')
            self.send_header("X-Repo-Commit", "0" * 40)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD(get)  # and none of the bytes that it promises

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            url = f"http://127.0.0.1:{hub.server_port}"
            assert said in plan(tmp_path, HF_ENDPOINT=url, HF_HUB_OFFLINE="0")
        finally:
            hub.shutdown()


def test_only_the_config_is_fetched_for_a_hub_id(tmp_path):
    asked, words = [], ("plan", "me/mine", "--tp", 3, "--json")

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            found = self.path.startswith("/me/mine/")
            self.send_response(200 if found else 404)
            known = {"ETag": '"a"', "X-Repo-Commit": "b" * 40}
            headers = known if found else {"X-Error-Code": "RepoNotFound"}
            for header in (headers | {"Content-Length": len(CONFIG)}).items():
                self.send_header(*header)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(CONFIG)

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
        online = {**env, "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
        fetched, absent = run(*words, **online).stdout, run("plan", "me/other", **online)
        hub.shutdown()
    assert {path.rpartition("/")[2] for path in asked} == {"config.json"}
    assert json.loads(fetched)["draft"] == "dspark" and run(*words, **env).stdout == fetched
    assert absent.returncode == 2 and "Check the name" in absent.stderr


def test_no_hub_is_not_taken_for_a_model_that_does_not_fit(tmp_path):
    assert "the hub cannot be reached" in plan(tmp_path, HF_HUB_OFFLINE="1")


def test_a_wrong_call_of_ours_is_not_blamed_on_the_hub(monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda: None)
    with pytest.raises(TypeError):
        find_config("someone/model")
