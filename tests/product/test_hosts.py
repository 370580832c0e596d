"""Generation on two `jax.distributed` processes. Run as a module, this file is one of them."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import jax_kv
from tests.backends import DISTRIBUTED
from tests.product.models import Table


def sample(**cache_options):
    model = Table.counting()
    options = {"max_new_tokens": 8, "temperature": 2.0, "key": jax.random.key(0)}
    return [
        np.asarray(
            run(model, [[1, 2], [7, 3]], cache=model.init_cache(2, 64, **cache_options), **options).tokens
        ).tolist()
        for run in (jax_kv.generate, jax_kv.rollout)
    ]


@pytest.mark.exhaustive
def test_each_host_gets_every_rows_tokens():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    options = {
        "cwd": Path(__file__).parents[2],
        "env": os.environ | DISTRIBUTED,
        "stdout": subprocess.PIPE,
    }
    hosts = [subprocess.Popen([sys.executable, "-m", __name__, address, rank], **options) for rank in "01"]
    try:
        outputs = [host.communicate(timeout=300)[0] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert [host.returncode for host in hosts] == [0, 0]
    assert [json.loads(output.splitlines()[-1]) for output in outputs] == [sample()] * 2


if __name__ == "__main__":
    jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1])
    mesh = jax.make_mesh((2,), ("data",), axis_types=(AxisType.Auto,))
    print(json.dumps(sample(sharding=NamedSharding(mesh, jax.P("data")))))
