"""Constrained decoding: SmolLM2 answers in a fixed JSON format, which it would not keep to if only asked.

The format is an automaton over characters. It is turned once into a table over tokens, which `logits_fn`
reads on the device to forbid every token that would leave the format. The model chooses among the rest, in
whatever tokens it likes. The same `logits_fn` works in `stream` and `rollout`.
"""

import json

import jax
import jax.numpy as jnp
import numpy as np

import jax_kv

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTINENTS = ["Africa", "Asia", "Europe", "North America", "Oceania", "South America"]
DIGITS = list("0123456789")
# An answer is one choice from each list in turn. Within a list, no choice may be a prefix of another.
FORMAT = [['{"continent": "'], CONTINENTS, ['", "year": '], ["1", "2"], DIGITS, DIGITS, DIGITS, ["}"]]
EVENTS = ["The Berlin Wall fell.", "Tokyo first held the Olympic Games."]


def build_automaton(pieces):
    """Gives each state as a dict from the allowed characters to their next states. The last one accepts."""
    states = [{}]
    for choices in pieces:
        start = len(states) - 1
        endings = []
        for choice in choices:
            state = start
            for character in choice[:-1]:
                if character not in states[state]:
                    states[state][character] = len(states)
                    states.append({})
                state = states[state][character]
            endings.append((state, choice[-1]))
        for state, character in endings:
            states[state][character] = len(states)
        states.append({})
    return states


def build_token_table(states, texts, stop_token):
    """Gives int32 `[states, vocab]`: the state after each token, or -1 if the token leaves the format."""
    tokens = {text: token for token, text in enumerate(texts)}
    prefixes = {text[:end] for text in texts for end in range(len(text) + 1)}
    table = np.full((len(states), len(texts)), -1, np.int32)

    def mark_tokens(row, state, text):
        """Enters in `row` each token that begins with `text` and goes on from `state`."""
        for character, following in states[state].items():
            longer = text + character
            if longer in tokens:
                row[tokens[longer]] = following
            if longer in prefixes:
                mark_tokens(row, following, longer)

    for state, row in enumerate(table):
        mark_tokens(row, state, "")
    table[-1, stop_token] = len(states) - 1
    return table


def keep_to_format(table, logits, tokens, step):
    """Follows each row's tokens so far through the table, and forbids what cannot come next."""
    start = jnp.zeros(len(tokens), jnp.int32)
    states = jax.lax.fori_loop(0, step, lambda nth, states: table[states, tokens[:, nth]], start)
    return jnp.where(table[states] >= 0, logits, -jnp.inf)


def ask(model, tokenizer, events, pieces):
    states = build_automaton(pieces)
    texts = [tokenizer.decode([token]) for token in range(model.vocab_size)]
    table = build_token_table(states, texts, tokenizer.stop_tokens[0])
    questions = [f"{event} On which continent, and in which year? Answer in JSON." for event in events]
    result = jax_kv.generate(
        model,
        [tokenizer.chat([{"role": "user", "content": question}]) for question in questions],
        max_new_tokens=len(states),  # Enough even if each token is one character.
        logits_fn=jax.tree_util.Partial(keep_to_format, table),
        stop_tokens=tokenizer.stop_tokens,
    )
    return [json.loads(tokenizer.decode(row)) for row in result.tokens]


def main():
    model = jax_kv.load_model(MODEL)
    tokenizer = jax_kv.load_tokenizer(MODEL)
    for event, answer in zip(EVENTS, ask(model, tokenizer, EVENTS, FORMAT), strict=True):
        print(event, answer)


if __name__ == "__main__":
    main()
