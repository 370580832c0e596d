import dataclasses
import io
import itertools
import json
import shutil

import numpy as np
import pytest

from jax_kv.cli import app
from tests.checkpoints import random_tensors, write_checkpoint
from tests.product.tokenizer_files import EOS, VOCAB, byte_ids, write_tokenizer

_SHAPE = {"vocab_size": VOCAB, "max_position_embeddings": 4096}


@pytest.fixture(scope="session")
def random_checkpoint(tmp_path_factory):
    return str(write_tokenizer(write_checkpoint(tmp_path_factory.mktemp("random"), **_SHAPE)))


@pytest.fixture(scope="session")
def scripted_checkpoint(tmp_path_factory):
    """After "a" it writes markup, an escape and wide characters, then stops. After anything else, "z"."""
    tensors = random_tensors(**_SHAPE)
    for name, tensor in tensors.items():
        tensor[...] = "norm" in name
    embedding, head = tensors["model.embed_tokens.weight"], tensors["lm_head.weight"]
    embedding[:, 0] = head[byte_ids("z")[0], 0] = 1
    for slot, (token, following) in enumerate(itertools.pairwise([*byte_ids("a[b]é\x1b😀"), EOS]), start=1):
        embedding[token] = np.arange(embedding.shape[1]) == slot
        head[following, slot] = 1
    return str(
        write_tokenizer(write_checkpoint(tmp_path_factory.mktemp("scripted"), tensors=tensors, **_SHAPE))
    )


@pytest.fixture
def edited_checkpoint(scripted_checkpoint, tmp_path):
    """A copy of the scripted checkpoint, with keys set in the JSON files that the arguments name."""

    def edit(**files):
        shutil.copytree(scripted_checkpoint, tmp_path, dirs_exist_ok=True)
        for name, changes in files.items():
            path = tmp_path / f"{name}.json"
            path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))
        return tmp_path

    return edit


@dataclasses.dataclass
class Outcome:
    status: int
    out: str
    err: str


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs a command line in this process. `stdin` is bytes in a pipe, or else the stream itself."""

    def run(*arguments, stdin=b"", to_terminal=False):
        if isinstance(stdin, bytes):
            stdin = io.TextIOWrapper(io.BytesIO(stdin), "utf-8", "surrogateescape")
        monkeypatch.setattr("sys.stdin", stdin)
        monkeypatch.setattr("sys.stdout.isatty", lambda: to_terminal)
        try:
            status = app.run([str(argument) for argument in arguments])
        except SystemExit as exit:
            status = exit.code
        return Outcome(status, *capsys.readouterr())

    return run
