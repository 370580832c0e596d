"""The races for a GPU. On a CPU they are rehearsed: tiny sizes, the interpreter, and meaningless times."""
