"""A byte-level tokenizer that is built offline and can encode any text."""

import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenizers import Tokenizer

VOCAB_SIZE = 512
BOS_TOKEN_ID = 0
EOS_TOKEN_ID = 1

# vLLM ignores the chat template of a DeepSeek-V3.2 checkpoint and writes these markers itself.
_BAR = "\N{FULLWIDTH VERTICAL LINE}"
_BOS = f"<{_BAR}begin▁of▁sentence{_BAR}>"
_EOS = f"<{_BAR}end▁of▁sentence{_BAR}>"
_USER = f"<{_BAR}User{_BAR}>"
_ASSISTANT = f"<{_BAR}Assistant{_BAR}>"
SPECIAL_TOKENS = (_BOS, _EOS, _USER, _ASSISTANT, "<think>", "</think>")

_CHAT_TEMPLATE = (
    "{{ bos_token }}"
    "{% for message in messages %}"
    "{% if message.role == 'user' %}" + _USER + "{{ message.content }}"
    "{% elif message.role == 'assistant' %}" + _ASSISTANT + "{{ message.content }}{{ eos_token }}"
    "{% else %}{{ message.content }}{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}" + _ASSISTANT + "{% endif %}"
)


def build_tokenizer(added_tokens: Sequence[str] = ()) -> "Tokenizer":
    """It gives text to every one of `VOCAB_SIZE` ids. `added_tokens` get the ids after those."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    singles = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    letters = "etaoinshrdlcumwf"
    merges = list(itertools.product(letters, letters))[: VOCAB_SIZE - len(singles)]
    tokens = singles + [first + second for first, second in merges]

    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS))
    tokenizer.add_tokens(list(added_tokens))
    return tokenizer


def write_tokenizer(directory: Path, added_tokens: Sequence[str] = ()) -> None:
    build_tokenizer(added_tokens).save(str(directory / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": _BOS,
        "eos_token": _EOS,
        "pad_token": _EOS,
        "clean_up_tokenization_spaces": False,
        "chat_template": _CHAT_TEMPLATE,
    }
    (directory / "tokenizer_config.json").write_text(json.dumps(config, indent=2) + "\n")
