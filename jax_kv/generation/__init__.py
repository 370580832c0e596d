"""Text generation over any pytree model: the request's checks, the compiled programs and the loop."""
