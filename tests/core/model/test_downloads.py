"""Against a stand-in for the hub, on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants

import tiny
from parsp_mm import ParspError
from parsp_mm.model.loading import at_revision

COMMIT = "a" * 40


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.answer()

    def do_GET(self):
        self.wfile.write(self.answer())

    def answer(self):
        files, name = self.server.files, self.path.partition("?")[0].rpartition("/")[2]
        self.server.asked.append((self.command, name))
        listing = [{"type": "file", "path": one, "size": len(files[one]), "oid": "0" * 40} for one in files]
        about = {"id": "org/model", "sha": COMMIT, "siblings": [{"rfilename": one} for one in files]}
        body = files.get(name) or json.dumps(listing if "/tree/" in self.path else about).encode()
        self.send_response(403 if name == self.server.withheld else 200)
        headers = {"Content-Length": len(body), "X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body).hexdigest()}
        for header, value in headers.items():
            self.send_header(header, str(value))
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    tiny.model().save_pretrained(tmp_path / "model", max_shard_size="200KB")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.asked = {file.name: file.read_bytes() for file in (tmp_path / "model").iterdir()}, []
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("lost", ["shard", "tokenizer.json"])
def test_an_interrupted_download_goes_on_and_a_whole_one_needs_no_hub(lost, hub, tmp_path):
    shards = sorted(name for name in hub.files if name.endswith(".safetensors"))
    hub.withheld = shards[-1] if lost == "shard" else lost
    with pytest.raises(ParspError, match="cannot load the revision"):
        at_revision("org/model", COMMIT)
    arrived = {file.name for file in (tmp_path / "cache").glob("*/snapshots/*/*")}
    assert (shards[0] in arrived) == (lost == "shard")
    hub.withheld, hub.asked = None, []
    folder = Path(at_revision("org/model", COMMIT))
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == hub.files
    assert not arrived & {name for command, name in hub.asked if command == "GET"}
    hub.asked = []
    assert at_revision("org/model", COMMIT) == str(folder) and not hub.asked
