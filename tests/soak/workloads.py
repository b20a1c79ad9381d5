"""What the clients ask, and how an answer is known to be right."""

import random
from dataclasses import dataclass, field

from tests.servers import tokens_of
from vllm_ascend_sfa.tools.tiny_model.lookup import LookupModel, make_questions
from vllm_ascend_sfa.tools.tiny_model.model import TinyModel
from vllm_ascend_sfa.tools.tiny_model.tokenizer import VOCAB_SIZE

USUAL_TOKENS = 200
LONG_TOKENS = 10 * USUAL_TOKENS
ANSWER_TOKENS = 8
_SHORT_LIST_TOKENS = 128
# The length of each shared prefix, and how often it is asked for. Blocks hold 32 tokens, so some
# requests need another while they decode, and others leave little to compute after a prefix hit.
PREFIXES = {22: 3, 118: 3, 192: 8, 256: 4, 406: 1}
# In fp32 another batch moves a logprob by about 1e-5.
NEAR_TIE = 1e-3


@dataclass
class Case:
    prompt: list[int]
    answer: list[int]
    weight: float = 1
    # By position, the token that came within NEAR_TIE of the answer's.
    runners_up: dict[int, int] = field(default_factory=dict)

    def judge(self, tokens):
        """Tokens after a near-tie answer another prompt, so they are not judged."""
        for position, (given, wanted) in enumerate(zip(tokens, self.answer, strict=False)):
            if given != wanted:
                return "near-tie" if self.runners_up.get(position) == given else "wrong"
        return "right"


class RandomPrompts:
    """Random weights in fp32. The right answer is the one that the request gets alone."""

    name = "fp32"
    model = TinyModel(num_layers=2, mtp=True)

    def __init__(self):
        self.engine_args = {}
        self._random = random.Random(0)

    def cases(self, server, per_prefix):
        cases = []
        for length, weight in PREFIXES.items():
            prefix = self._tokens(length)
            for _ in range(per_prefix):
                prompt = prefix + self._tokens(self._random.randint(1, 9))
                cases.append(self._alone(server, prompt, weight))
        return cases

    def case_of_length(self, server, length):
        return self._alone(server, self._tokens(length))

    def _tokens(self, count):
        return self._random.choices(range(VOCAB_SIZE), k=count)

    def _alone(self, server, prompt, weight=1):
        options = {"logprobs": 2, "return_tokens_as_token_ids": True}
        unshared = str(self._random.random())
        reply = server.complete(prompt, ANSWER_TOKENS, cache_salt=unshared, **options)
        runners_up = {}
        for position, top in enumerate(reply["choices"][0]["logprobs"]["top_logprobs"]):
            best, second = sorted(top, key=top.get, reverse=True)[:2]
            if top[best] - top[second] < NEAR_TIE:
                runners_up[position] = int(second.removeprefix("token_id:"))
        return Case(prompt, tokens_of(reply), weight, runners_up)


class Lookups:
    """The lookup task with both caches in int8. The right answer follows from the prompt."""

    name = "int8"
    model = LookupModel()

    def __init__(self):
        indexer = {"indexer_kv_dtype": "int8"}
        self.engine_args = {"kv_cache_dtype": "int8", "attention_config": indexer}

    def cases(self, server, per_prefix):
        return [
            case
            for length, weight in PREFIXES.items()
            for case in self._on_one_list(length, per_prefix, weight)
        ]

    def case_of_length(self, server, length):
        return self._on_one_list(length, 1)[0]

    def _on_one_list(self, length, count, weight=1):
        # All drafts are right, so only longer answers stay long enough to outgrow the cache.
        hops = 4 * ANSWER_TOKENS if length < _SHORT_LIST_TOKENS else ANSWER_TOKENS
        # A prompt has two tokens for each link and twelve more, so it ends just past `length`.
        questions = make_questions(count, links=length // 2 - 4, hops=hops, seed=length)
        return [Case(each.prompt_tokens, each.answer_tokens, weight) for each in questions]
