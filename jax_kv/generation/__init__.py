"""Text generation over any pytree model. Start with `advance`, which `stream` calls and `rollout` loops."""
