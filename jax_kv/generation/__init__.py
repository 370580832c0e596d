"""Text generation over any pytree model.

Start with advance.py, whose one step generate.py calls from the host, and rollout.py loops on the device.
Both first check their arguments (request.py, settings.py), and take the model apart into arrays (model.py).
A step draws tokens (sampling.py), after the caller's own changes to the logits (logits_fn.py) and top-k and
top-p (filters.py). sample.py offers that draw alone.
"""
