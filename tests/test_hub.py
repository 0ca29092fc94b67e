"""The Hub's own client, against a stand-in for the Hub on this machine."""

import hashlib
import http.server
import json
import shutil
import threading
import urllib.parse

import huggingface_hub
import pytest

import jaxinfer as ji
from jaxinfer.checkpoint import weight_files
from tests.checkpoint_files import assert_same_model, halved
from tests.text.layouts import LAYOUTS
from tests.tiny_tokenizer import save_tokenizer

REPO, COMMIT = "someone/tiny", "a" * 40


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path, folder = urllib.parse.unquote(urllib.parse.urlparse(self.path).path), self.server.folder
        files = {str(each.relative_to(folder)): each.read_bytes() for each in folder.rglob("*") if each.is_file()}
        if "/tree/" in path:
            listing = [
                {"type": "file", "path": name, "size": len(data), "oid": digest(data)} for name, data in files.items()
            ]
            body = json.dumps(listing).encode()
        elif path.startswith("/api/"):
            body = json.dumps({"id": REPO, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}).encode()
        else:
            body = files[path.split("/", 5)[5]]
        self.send_response(self.server.status)
        for name, value in {"Content-Length": len(body), "X-Repo-Commit": COMMIT, "ETag": f'"{digest(body)}"'}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def hub(checkpoint, tmp_path, monkeypatch):
    """Serves `hub.folder` as REPO, to a client with an empty cache."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.status = save_tokenizer(shutil.copytree(checkpoint("llama"), tmp_path / "repo")), 200
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        download, endpoint = huggingface_hub.snapshot_download, f"http://127.0.0.1:{server.server_port}"
        options = {"endpoint": endpoint, "cache_dir": tmp_path / "cache", "token": False}
        monkeypatch.setattr(
            huggingface_hub, "snapshot_download", lambda *args, **more: download(*args, **more, **options)
        )
        monkeypatch.setattr(
            huggingface_hub, "list_repo_files", huggingface_hub.HfApi(endpoint, token=False).list_repo_files
        )
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        yield server
        server.shutdown()


def shard(folder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(weight_files, "SHARD_BYTES", 100_000)
        ji.save(ji.load(folder), folder)


def test_a_single_file_outranks_a_stale_index(hub, tmp_path, monkeypatch):
    ji.save(expected := halved(ji.load(hub.folder)), tmp_path / "tuned")
    shard(hub.folder, monkeypatch)
    shutil.copy(tmp_path / "tuned" / "model.safetensors", hub.folder)
    with pytest.warns(UserWarning, match=r"index\.json is ignored"):
        assert_same_model(ji.load(REPO), expected)
    assert not list((tmp_path / "cache").rglob("model-*"))


def test_an_adapter_beside_the_weights_gets_its_warning(hub):
    (hub.folder / "adapter_config.json").write_text("{}")
    with pytest.warns(UserWarning, match="adapter, which is not applied"):
        ji.load(REPO)


def test_offline_a_model_loads_that_was_cached_without_its_tokenizer(hub, monkeypatch):
    shard(hub.folder, monkeypatch)
    huggingface_hub.snapshot_download(REPO, allow_patterns=["model*", "config.json", "generation_config.json"])
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    model = ji.load(REPO)
    assert_same_model(model.layers, ji.load(hub.folder).layers)
    for needs_the_tokenizer in (ji.load_tokenizer, ji.LLM):
        with pytest.raises(ValueError, match="not fully downloaded"):
            needs_the_tokenizer(REPO)


def test_offline_a_cache_that_lacks_only_the_rarer_files_will_do(hub, monkeypatch):
    (hub.folder / "added_tokens.json").write_text("{}")
    huggingface_hub.snapshot_download(REPO, ignore_patterns=["added_tokens.json"])
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert ji.LLM(REPO).tokenizer.has_chat_template


@pytest.mark.parametrize("missing", ["generation_config.json", "model.safetensors"])
def test_offline_a_file_that_matters_is_missed(hub, monkeypatch, missing):
    huggingface_hub.snapshot_download(REPO, ignore_patterns=[missing])
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ValueError, match="not fully downloaded"):
        ji.load(REPO)


@pytest.mark.parametrize("layout", ["qwen_vocabulary", "named_templates_in_files"])
def test_all_of_a_tokenizers_files_are_downloaded(hub, tmp_path, layout):
    hub.folder = tmp_path / "tokenizer"
    hub.folder.mkdir()
    LAYOUTS[layout](hub.folder)
    ids = [
        ji.load_tokenizer(each).encode_chat([{"role": "user", "content": "a"}], tools=[{}])
        for each in (REPO, hub.folder)
    ]
    assert ids[0] == ids[1]
    assert ji.load_tokenizer(REPO).decode(ids[0]).startswith("Tools!") == (layout == "named_templates_in_files")


def test_a_refusal_names_the_tokens_access(hub):
    hub.status = 403
    with pytest.raises(ValueError, match=r"HTTP 403.*your token"):
        ji.load(REPO)
