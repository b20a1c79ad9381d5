"""The requests of a rehearsal, its steps, and a stand-in for the model."""

from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor
from vllm.sampling_params import SamplingParams

from vllm_ascend_sfa.tools.doctor.workload import RunnerSizes

# The last prompt takes two steps. A batch's options choose the sampler's path, so after the mixed
# batches each of the first four requests has one to itself.
REQUESTS = 8
BATCHES = [list(range(REQUESTS))] * 3 + [[0], [1], [2], [3]]
WITH_GRAMMAR = (3, 6)
LIKELY_TOKENS = 64


class Script:
    """Seeded, and drawn on the host, so that it is the same for every device."""

    def __init__(self, sizes: RunnerSizes) -> None:
        self._random = random = np.random.default_rng(0)
        self._vocab_size = sizes.vocab_size
        self.likely = np.linspace(0, sizes.vocab_size - 1, LIKELY_TOKENS).astype(int).tolist()
        # The likely tokens stand well apart, so that no rounding of a device's can reorder them.
        logits = random.normal(-8, 1, (LIKELY_TOKENS, sizes.vocab_size))
        for row in logits:
            row[self.likely] = random.permutation(LIKELY_TOKENS) / 8
        self._logits = torch.from_numpy(logits).to(sizes.dtype)
        start, end = self.likely[1:3], self.likely[3:5]
        self.reasoning = SimpleNamespace(
            reasoning_start_token_ids=start,
            natural_reasoning_end_token_ids=end[1:],
            reasoning_end_token_ids=end,
        )

    def logits_after(self, tokens: Tensor) -> Tensor:
        return self._logits[tokens.cpu().long() % 61].to(tokens.device)

    def prompt(self, length: int) -> list[int]:
        """It ends by opening the reasoning, and leaves half of the likely tokens unpenalised."""
        start = self.reasoning.reasoning_start_token_ids
        return self._random.choice(self.likely[::2], length - len(start)).tolist() + start

    def grammar_bitmask(self, rows: int) -> np.ndarray:
        shape = rows, -(-self._vocab_size // 32)
        return self._random.integers(-(2**31), 2**31, shape, dtype=np.int32)

    def requests(self) -> list[SamplingParams]:
        likely = self.likely
        requests = [
            SamplingParams(temperature=0),
            SamplingParams(top_p=0.83),
            SamplingParams(temperature=1.3, top_k=12, logprobs=2),
            SamplingParams(temperature=1.7, logprob_token_ids=likely[-3:]),
            SamplingParams.for_sampler_warmup(),
            SamplingParams(
                temperature=0,
                repetition_penalty=1.37,
                frequency_penalty=0.41,
                presence_penalty=0.29,
                _bad_words_token_ids=[[likely[5]], *([token, token] for token in likely[:8])],
            ),
            SamplingParams(
                min_p=0.05,
                allowed_token_ids=likely[16:],
                logit_bias={likely[-1]: 2.3},
                min_tokens=3,
                stop_token_ids=likely[16:32],
            ),
            SamplingParams(temperature=0.7, thinking_token_budget=1, prompt_logprobs=2),
        ]
        for params in requests:
            params.seed = int(self._random.integers(-(2**63), 2**63))
        return requests
