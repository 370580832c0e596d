"""Language models from Hugging Face checkpoints.

- `load_model` (loading.py) fetches the files (hub.py), reads the settings (config.py, families.py,
  rope_config.py, generation_config.py), and reads the weights (checkpoint.py) onto their devices
  (placement.py).
- A `Decoder` (decoder.py) checks a call, and runs one pass (forward.py) over its modules (modules.py).
- A `Tokenizer` (tokenizer.py) encodes text, and conversations through chat.py.
"""
