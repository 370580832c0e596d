"""A tokenizer with one token for each byte, written beside a tiny checkpoint."""

import json
from pathlib import Path

SPECIAL = ["<s>", "<turn>", "</s>"]
BOS, TURN, EOS = range(3)
VOCAB = len(SPECIAL) + 256
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<turn>{{ message.role[0] }}{{ message.content }}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}<turn>a{% endif %}"
)


def byte_ids(text):
    return [len(SPECIAL) + byte for byte in (text if isinstance(text, bytes) else text.encode())]


def tokenizer_spec():
    """In Llama 2's manner: a BOS first, and bytes for whatever the vocabulary lacks, which is everything."""
    tokens = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256))]
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    single = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    return {
        "version": "1.0",
        "added_tokens": [{"id": index, "content": token, **flags} for index, token in enumerate(SPECIAL)],
        "normalizer": None,
        "pre_tokenizer": None,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [BOS], "tokens": ["<s>"]}},
        },
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
        "model": {
            "type": "BPE",
            "byte_fallback": True,
            "vocab": {token: index for index, token in enumerate(tokens)},
            "merges": [],
        },
    }


def write_tokenizer(folder, *, spec=None, **changes):
    """Writes the tokenizer, with those changes to its configuration. Returns the folder."""
    folder = Path(folder)
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE} | changes
    (folder / "tokenizer.json").write_text(json.dumps(spec or tokenizer_spec()))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder
