"""`save_cache` writes a file whole, or leaves the earlier one alone."""

import os
import signal
import stat
import subprocess
import sys

import jax
import pytest
from safetensors import SafetensorError

from jax_kv import load_cache, save_cache
from jax_kv.cache import file_format
from tests.core.saving.helpers import assert_holds, released


@pytest.fixture
def cache():
    return load_cache(released("plain"))


def test_caches_that_cannot_be_saved(path, cache):
    for traced in (lambda cache: save_cache(path, cache), lambda _: save_cache(path, cache)):
        with pytest.raises(TypeError, match="cannot run under jit"):
            jax.jit(traced)(cache)
    with pytest.raises(TypeError, match="must be a KVCache, got list"):
        save_cache(path, [cache])
    with pytest.raises(ValueError, match="sliced or stacked"):
        save_cache(path, jax.tree.map(lambda x: x[None], jax.device_get(cache)))
    jax.jit(lambda cache: cache.rewind(1), donate_argnums=0)(cache)
    with pytest.raises(ValueError, match="was donated"):
        save_cache(path, cache)
    assert not os.listdir(path.parent)


@pytest.mark.parametrize(
    ("failure", "error"), [(SafetensorError("No space"), OSError), (KeyboardInterrupt(), KeyboardInterrupt)]
)
def test_a_failed_save_leaves_the_earlier_file_alone(path, cache, monkeypatch, failure, error):
    def fail(tensors, temporary, header):
        temporary.write_bytes(b"half")
        raise failure

    path.write_bytes(b"earlier")
    monkeypatch.setattr(file_format, "save_file", fail)
    with pytest.raises(error):
        save_cache(path, cache)
    assert (os.listdir(path.parent), path.read_bytes()) == ([path.name], b"earlier")


def test_a_killed_save_leaves_the_earlier_file_whole(path):
    path.write_bytes(b"earlier")
    script = f"""if True:
        import resource, signal
        from jax_kv import load_cache, save_cache
        cache = load_cache({str(released("plain"))!r})
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (300, 300))
        save_cache({str(path)!r}, cache)
    """
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGXFSZ
    assert path.read_bytes() == b"earlier"


def test_permissions_and_links_are_those_of_an_ordinary_write(path, cache):
    (ordinary := path.with_name("ordinary")).touch()
    save_cache(path, cache)
    assert path.stat().st_mode == ordinary.stat().st_mode
    path.chmod(0o640)
    (link := path.with_name("link")).symlink_to(path)
    save_cache(link, load_cache(released("ring")))
    assert (link.is_symlink(), stat.S_IMODE(path.stat().st_mode)) == (True, 0o640)
    assert_holds(load_cache(path), "ring")
    assert sorted(os.listdir(path.parent)) == [path.name, "link", "ordinary"]


def test_paths_that_cannot_be_written(path, cache):
    with pytest.raises(FileNotFoundError, match="missing/cache'"):
        save_cache(path.parent / "missing" / "cache", cache)
    for folder in (path.parent, f"{path}/"):
        with pytest.raises(IsADirectoryError):
            save_cache(folder, cache)
    os.mkfifo(path)
    with pytest.raises(OSError, match="Not a regular file"):
        save_cache(path, cache)
