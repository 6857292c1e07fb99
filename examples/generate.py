"""Quantizes a published language model, saves it, loads it again and chats with it.

    pip install ".[examples]"
    python -m examples.generate --kind=int4

It answers `--prompt`, and then each line that you type, until the input ends. The weights are Hugging Face's
`HuggingFaceTB/SmolLM2-135M-Instruct` (Apache-2.0). The model, in `llama.py`, is plain JAX.
"""

import itertools
import os
import sys
import time
from collections.abc import Iterator, Sequence

import huggingface_hub
import numpy as np
import tokenizers
from absl import app, flags, logging

import cubek_jax as ck
from examples import llama

KIND = flags.DEFINE_enum("kind", "int8", ["int8", "int4"], "What the weights become.")
FILE = flags.DEFINE_string("file", "smollm2.safetensors", "Where they are saved.")
PROMPT = flags.DEFINE_string("prompt", "Why do lighthouses flash?", "The first message.")

_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SLOTS, _LONGEST_ANSWER = 4096, 256
_PIECE = 32  # A message is read in pieces of so many tokens, so that its length needs no new compiling.


class Chat:
    """A model with the cache of all that has been said."""

    def __init__(self, config: llama.Config, weights: llama.Weights) -> None:
        self.weights, self.cache, self.length = weights, llama.empty_cache(config, _SLOTS), 0
        self.model = ck.jit(
            lambda small, *others: llama.apply(config, ck.dequantize(small), *others),
            activations="int8",
            donate_argnums=1,
        )

    def read(self, tokens: Sequence[int]) -> int:
        """Adds tokens to the cache, and gives the likeliest next one."""
        for start in range(0, len(tokens), _PIECE):
            piece = tokens[start : start + _PIECE]
            padded = np.resize(np.array(piece, np.int32), 1 if len(piece) == 1 else _PIECE)
            logits, self.cache = self.model(self.weights, self.cache, padded, self.length)
            self.length += len(piece)
        return int(np.asarray(logits)[len(piece) - 1].argmax())

    def answer(self, message: Sequence[int], end: int) -> Iterator[int]:
        token = self.read(message)
        for _ in range(_LONGEST_ANSWER):
            if token == end:
                break
            yield token
            token = self.read([token])


def main(argv: Sequence[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    config, weights = llama.download(_NAME)
    tokenizer = tokenizers.Tokenizer.from_file(
        huggingface_hub.hf_hub_download(_NAME, "tokenizer.json")
    ).compile()
    ck.save(FILE.value, ck.quantize_tree(weights, KIND.value))
    print(
        f"{sum(w.nbytes for w in weights.values()) >> 20} MiB became {os.path.getsize(FILE.value) >> 20} MiB"
    )

    def encoded(text: str, is_users: bool = False) -> list[int]:
        return list(tokenizer.encode(text, encode_special_tokens=is_users).ids)

    chat, (end,) = Chat(config, ck.load(FILE.value)), encoded("<|im_end|>")
    chat.read(encoded("<|im_start|>system\nYou are a helpful"))
    chat.read(encoded(" assistant"))  # Now a piece and a single token have both been compiled.
    print(f"> {PROMPT.value}")
    for line in itertools.chain([PROMPT.value], sys.stdin):
        message = encoded("<|im_end|>\n<|im_start|>user\n") + encoded(line.strip(), is_users=True)
        message += encoded("<|im_end|>\n<|im_start|>assistant\n")
        if chat.length + len(message) + _PIECE + _LONGEST_ANSWER > _SLOTS:
            sys.exit(f"the conversation would not fit in {_SLOTS} tokens")
        stream, times = tokenizer.decode_stream(), []
        for token in chat.answer(message, end):
            times.append(time.perf_counter())
            print(stream.step(token) or "", end="", flush=True)
        speed = f", {1 / np.median(np.diff(times)):.0f} a second" if len(times) > 1 else ""
        print(f"\n[{len(times)} tokens{speed}]\n> ", end="", flush=True)
    print()


if __name__ == "__main__":
    app.run(main)
