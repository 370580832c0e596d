import atexit
import gc

# Importing JAX and tracing make millions of objects. At the default threshold, collecting them takes up to a
# tenth of the time. This is set here so that the processes that tests start have it too.
gc.set_threshold(100_000)
atexit.register(gc.freeze)  # Nor need they be collected on the way out.
