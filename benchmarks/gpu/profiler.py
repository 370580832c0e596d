"""A chain's time on the device, from torch.profiler. CUPTI reports the whole process's kernels, JAX's too."""

import collections
import json
import math
import os
import pathlib
import statistics
import tempfile
import time

from torch.profiler import ProfilerActivity, profile

from benchmarks.gpu.chain import Chain, on_card
from benchmarks.race import DeviceTime

_ON_THE_DEVICE = "kernel", "gpu_memcpy", "gpu_memset"
_MARGIN = 0.005  # Seconds. The profiler drops events that the GPU clock's drift puts outside its window.


def device_time(chain: Chain) -> DeviceTime:
    os.environ.setdefault("TEARDOWN_CUPTI", "0")  # Attaching again can crash a process that has CUDA graphs.
    chain.flush()()
    activity = ProfilerActivity.CUDA if on_card() else ProfilerActivity.CPU
    with profile(activities=[activity], acc_events=True) as session:
        time.sleep(_MARGIN)
        chain.run()
        time.sleep(_MARGIN)
    chain.undo()
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "trace.json")
        session.export_chrome_trace(str(path))
        trace = json.loads(path.read_text(encoding="utf-8", errors="replace"), strict=False)
    return summarise(trace["traceEvents"], chain.steps)


def summarise(events: list[dict], steps: int) -> DeviceTime:
    """From a Chrome trace in microseconds. Kernels can overlap, so it takes the union of their intervals."""
    launches = sorted((e for e in events if e.get("cat") in _ON_THE_DEVICE), key=lambda event: event["ts"])
    if len(launches) < steps:
        raise RuntimeError(f"the profiler recorded {len(launches)} launches in {steps} steps")
    busy, covered_to, durations = 0.0, -math.inf, collections.defaultdict(list)
    for launch in launches:
        end = max(covered_to, launch["ts"] + launch["dur"])
        busy += end - max(covered_to, launch["ts"])
        covered_to = end
        durations[launch["name"]].append(1e-6 * launch["dur"])
    # The kernels of one graph launch share the id of the host's call.
    host_calls = len({launch.get("args", {}).get("correlation") for launch in launches})
    return DeviceTime(
        seconds=1e-6 * busy / steps,
        launches=len(launches) / steps,
        cuda_graph="yes" if host_calls == 1 else "no" if host_calls == len(launches) else "in part",
        kernels={
            name: {"launches": len(times) / steps, "mean_seconds": statistics.fmean(times)}
            for name, times in durations.items()
        },
    )
