"""Downloads, through the real client, from a small hub on the loopback interface."""

import hashlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, errors, hf_hub_download, snapshot_download

from jax_kv import UnsupportedError, load_model, load_tokenizer
from jax_kv.models.hub import read_checkpoint
from tests.checkpoints import write_checkpoint
from tests.marks import exhaustive
from tests.product.tokenizer_files import EOS, TURN, byte_ids, write_tokenizer

NAME = "owner/tiny"


def sha(data):
    return hashlib.sha1(data).hexdigest()


class Hub(HTTPServer):
    """Serves one repository. `revisions` maps each branch to a folder.

    `faults` maps the number of a request, counted from 1, to the status that it gets instead of its answer.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.revisions, self.downloads, self.gated, self.down = {}, [], False, False
        self.requests, self.faults = 0, {}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.requests += 1
        if hub.down or hub.requests in hub.faults:
            return self.reply(hub.faults.get(hub.requests, 503))
        if NAME not in path:
            return self.reply(401, {"X-Error-Code": "RepoNotFound"})
        route, revision, file = [*path.partition(NAME)[2].split("/", 3)[1:], "", "", ""][:3]
        if (folder := hub.revisions.get(revision or "main")) is None:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        commit = sha(bytes(folder))
        hub.revisions[commit] = folder
        names = [each.relative_to(folder).as_posix() for each in folder.rglob("*.*")]
        if route == "tree":
            tree = [{"type": "file", "path": name, "size": 1, "oid": commit} for name in names]
            return self.reply(200, body=json.dumps(tree).encode())
        if not file:
            files = [{"rfilename": name} for name in names]
            return self.reply(200, body=json.dumps({"id": NAME, "sha": commit, "siblings": files}).encode())
        if hub.gated:
            return self.reply(403, {"X-Error-Code": "GatedRepo"})
        if file not in names:
            return self.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if self.command == "GET":
            hub.downloads.append(file)
        body = (folder / file).read_bytes()
        return self.reply(200, {"X-Repo-Commit": commit, "ETag": sha(body)}, body)

    do_HEAD = do_GET

    def reply(self, status, headers=None, body=b""):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        """Keeps standard error for the client."""


def point_client_at(port, monkeypatch):
    endpoint = f"http://127.0.0.1:{port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """The seconds that the client would have slept between its retries."""
    waits = []
    monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(sleep=waits.append))
    return waits


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    with Hub() as hub:
        hub.revisions["main"] = write_checkpoint(tmp_path / "main", shards=2)
        point_client_at(hub.server_port, monkeypatch)
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        yield hub
        hub.shutdown()


@pytest.fixture(params=["offline mode", "Check the network", "HTTP 503"])
def cut_off(request, hub, monkeypatch):
    """A function that takes the hub away in one of three ways, and gives the words for it."""

    def cut_off():
        if request.param == "offline mode":
            monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        elif request.param == "HTTP 503":
            hub.down = True
        else:
            point_client_at(deaf.getsockname()[1], monkeypatch)
        return request.param

    with socket.socket() as deaf:  # It holds a port and does not listen.
        deaf.bind(("127.0.0.1", 0))
        yield cut_off


def test_only_what_is_needed_is_downloaded_and_only_once(hub):
    folder = hub.revisions["main"]
    (folder / "generation_config.json").write_text('{"eos_token_id": [5, 6]}')
    needed = sorted(file.name for file in folder.iterdir())
    for extra in ("pytorch_model.bin", "consolidated.safetensors", "modeling.py", "tokenizer.json"):
        (folder / extra).write_text("not needed")
    assert load_model(NAME).stop_tokens == load_model(NAME).stop_tokens == (5, 6)
    assert sorted(hub.downloads) == needed


def test_additional_chat_templates_are_downloaded(hub, cut_off):
    folder = write_tokenizer(hub.revisions["main"]) / "additional_chat_templates"
    folder.mkdir()
    (folder / "tool_use.jinja").write_text("{{ tools[0].name }}")

    def prompt():
        return load_tokenizer(NAME).chat(
            [{"role": "user", "content": ""}], variables={"tools": [{"name": "add"}]}
        )

    assert prompt() == byte_ids("add")
    cut_off()
    assert prompt() == byte_ids("add")


def test_progress_goes_to_standard_error_if_that_is_a_terminal(capsys, monkeypatch):
    load_model(NAME)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", f"{constants.HF_HUB_CACHE}-2")
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    load_model(NAME)
    output = capsys.readouterr()
    assert "Fetching 2 files" in output.err
    assert not output.out


def test_revisions(hub, tmp_path):
    hub.revisions["v2"] = write_checkpoint(tmp_path / "v2", vocab_size=50)
    assert [load_model(NAME, revision=revision).vocab_size for revision in (None, "v2")] == [96, 50]
    with pytest.raises(FileNotFoundError, match="no revision 'v3'"):
        load_model(NAME, revision="v3")


def test_a_branch_that_has_moved_is_followed(hub, tmp_path):
    load_model(NAME)
    hub.revisions["main"] = write_checkpoint(tmp_path / "newer", vocab_size=50)
    assert load_model(NAME).vocab_size == 50


def test_files_come_from_one_commit_though_the_branch_moves_meanwhile(hub, tmp_path):
    (hub.revisions["main"] / "generation_config.json").write_text('{"eos_token_id": 5}')

    def read(source):
        hub.revisions["main"] = write_checkpoint(tmp_path / "newer")
        return source.read_settings("generation_config.json").values

    assert read_checkpoint(NAME, None, "config.json", read) == {"eos_token_id": 5}


@pytest.mark.parametrize("download", [load_model, exhaustive(snapshot_download)])
def test_a_complete_download_outlives_a_new_commit(hub, tmp_path, cut_off, download):
    download(NAME)
    hub.revisions["v2"] = write_checkpoint(tmp_path / "v2", vocab_size=40)
    load_model(NAME, revision="v2")
    hub.revisions["main"] = write_tokenizer(write_checkpoint(tmp_path / "newer", vocab_size=50))
    load_tokenizer(NAME)
    cut_off()
    assert load_model(NAME).vocab_size == 96


def test_another_revision_never_stands_in(hub, tmp_path, monkeypatch):
    hub.revisions["v2"] = write_checkpoint(tmp_path / "v2")
    load_model(NAME, revision="v2")
    write_tokenizer(hub.revisions["main"])
    load_tokenizer(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ConnectionError, match="offline mode"):
        load_model(NAME)


@pytest.fixture
def bare_download(hub, tmp_path):
    """Another program has fetched the weights and `tokenizer.json`, but not the files of settings."""
    hub.revisions["main"] = folder = write_checkpoint(tmp_path / "chat")
    write_tokenizer(folder, eos_token="<turn>", additional_special_tokens=["<tool>"])
    (folder / "generation_config.json").write_text('{"eos_token_id": 5}')
    for name in ("config.json", "model.safetensors", "tokenizer.json"):
        hf_hub_download(NAME, name)


@pytest.mark.parametrize(("load", "stop_tokens"), [(load_model, (5, TURN)), (load_tokenizer, (TURN,))])
@pytest.mark.parametrize("faults", [1, 3])
def test_a_hub_error_is_retried_and_not_taken_for_absent_files(hub, bare_download, load, stop_tokens, faults):
    hub.faults = {hub.requests + 1 + request: 503 for request in range(faults)}
    assert load(NAME).stop_tokens == stop_tokens


@pytest.mark.parametrize("load", [load_model, load_tokenizer])
def test_without_the_hub_a_file_that_it_may_have_is_missed(bare_download, cut_off, load):
    with pytest.raises(ConnectionError, match=rf"lacks \w+\.json.*{cut_off()}.*pass .*snapshots") as caught:
        load(NAME)
    load(str(caught.value).rpartition("pass ")[2])


def test_offline_mode_uses_what_transformers_downloaded(hub, monkeypatch):
    """It fetches file by file, and the client marks each file that the hub does not have."""
    folder = write_tokenizer(hub.revisions["main"])
    for file in folder.iterdir():
        hf_hub_download(NAME, file.name)
    with pytest.raises(errors.EntryNotFoundError):
        hf_hub_download(NAME, "generation_config.json")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert load_model(NAME).stop_tokens == load_tokenizer(NAME).stop_tokens == (EOS,)


def test_an_earlier_download_serves_without_the_hub(hub, tmp_path, cut_off, waits):
    hub.revisions["v2"] = write_checkpoint(tmp_path / "v2", vocab_size=50)
    for revision in (None, "v2"):
        load_model(NAME, revision=revision)
    cut_off()
    assert [load_model(NAME, revision=revision).vocab_size for revision in (None, "v2")] == [96, 50]
    assert not waits


def test_no_hub_and_no_earlier_download(hub, cut_off, waits):
    with pytest.raises(ConnectionError, match=cut_off()) as caught:
        load_model(NAME)
    assert NAME in str(caught.value)
    assert "\n" not in str(caught.value)
    assert bool(waits) == hub.down  # Only a hub that answers is waited for.
    assert not hub.down or "network" not in str(caught.value)
    assert ("Unset HF_HUB_OFFLINE, or pass a folder" in str(caught.value)) == constants.HF_HUB_OFFLINE


@pytest.mark.parametrize("status", [exhaustive(429), 503])
def test_one_fault_passes_at_whichever_request_of_a_first_load(hub, monkeypatch, status):
    write_tokenizer(hub.revisions["main"])

    def first_load():
        hub.requests = 0
        monkeypatch.setattr(constants, "HF_HUB_CACHE", f"{constants.HF_HUB_CACHE}+")
        return load_tokenizer(NAME).chat([{"role": "user", "content": "hi"}]), load_model(NAME).vocab_size

    expected, requests = first_load(), hub.requests
    for request in range(1, requests + 1):
        hub.faults = {request: status}
        assert first_load() == expected
        assert hub.requests >= request


def test_the_client_backs_off_while_a_fault_lasts(hub, waits):
    hub.faults = dict.fromkeys(range(1, 6), 503)
    assert load_model(NAME).vocab_size == 96
    assert waits == [1, 2, 4]


def test_no_hub_and_half_a_download(tmp_path, cut_off):
    load_model(NAME)
    next(tmp_path.glob("cache/*/snapshots/*/model-00002-*")).unlink()
    with pytest.raises(ConnectionError, match=f"lacks model-00002-of-00002.safetensors.*{cut_off()}"):
        load_model(NAME)


def test_an_unknown_model():
    with pytest.raises(FileNotFoundError, match=r"'owner/absent' is neither a folder nor a model.*spelling"):
        load_model("owner/absent")


def test_a_gated_model(hub):
    hub.gated = True
    with pytest.raises(PermissionError, match=r"gated.*HF_TOKEN"):
        load_model(NAME)


def test_a_download_with_nowhere_to_go(tmp_path):
    (tmp_path / "cache").write_text("a file in the folder's place")
    with pytest.raises(OSError, match=r"cannot store.*HF_HOME"):
        load_model(NAME)


def test_nothing_large_is_downloaded_for_an_unsupported_model(hub, tmp_path):
    hub.revisions["main"] = write_checkpoint(tmp_path / "other", model_type="mamba")
    with pytest.raises(UnsupportedError, match="mamba"):
        load_model(NAME)
    assert hub.downloads == ["config.json"]


def test_pickles_are_not_downloaded(hub, tmp_path):
    hub.revisions["main"] = folder = write_checkpoint(tmp_path / "old")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(UnsupportedError, match="pickled"):
        load_model(NAME)
    assert hub.downloads == ["config.json"]
