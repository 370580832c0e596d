"""Notes on where a run departs from the checkpoint's own settings, with the flags that would apply them."""

import argparse
from collections.abc import Mapping


def on_sampling(defaults: Mapping[str, object], options: argparse.Namespace) -> str | None:
    """Names the checkpoint's settings that no flag sets."""
    unused = {name: value for name, value in defaults.items() if getattr(options, name) is None}
    if unused.get("temperature", options.temperature) == 0:  # In greedy decoding only the penalty counts.
        unused = {name: value for name, value in unused.items() if name == "repetition_penalty"}
    if not unused:
        return None
    flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in unused.items())
    return f"Not using the checkpoint's settings for {', '.join(unused)}. To use them, add: {flags}"
