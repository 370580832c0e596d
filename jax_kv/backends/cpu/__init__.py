"""The native CPU kernel: the C++ in `native/`, and its binding."""
