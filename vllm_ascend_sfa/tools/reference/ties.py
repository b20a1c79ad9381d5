"""Finds the near-ties in a transformers model's top-k choices, and takes their other side."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

# A near-tie is a gap between the last score taken and the first one left of at most this share of
# the row's RMS score. That is 512 fp32 roundoffs (2**-24); sums of a few hundred terms through a
# few layers gather some tens.
NEAR_TIE_MARGIN = 2.0**-15


class Choice(NamedTuple):
    """One top-k of one token. `kind` is "keys", "expert groups" or "experts"."""

    position: int
    layer: int
    kind: str


@dataclass
class Choices:
    """What the top-k calls of one sequence chose."""

    near_ties: dict[Choice, float] = field(default_factory=dict)
    keys: dict[int, list[Tensor]] = field(default_factory=dict)


class ChoiceWatcher(TorchFunctionMode):
    """Intercepts `topk`, because transformers returns the indices but not the scores behind them.

    A choice in `flips` takes its runner-up in place of its last pick, but only if it is a near-tie.
    """

    def __init__(self, flips: Collection[Choice]) -> None:
        super().__init__()
        self.choices = Choices()
        self._flips = flips
        self._first_position = 0
        self._layer = 0
        self._expected_calls: list[str | None] = []

    @contextmanager
    def watching(self, model: PreTrainedModel, first_position: int) -> Iterator[None]:
        """Watch one forward pass, over tokens that start at `first_position`."""
        self._first_position = first_position
        with ExitStack() as stack:
            for index, layer in enumerate(model.model.layers):
                # The router's first call only sums two scores per group, so a tie changes nothing.
                for module, calls in (
                    (layer.self_attn.indexer, ("keys",)),
                    (getattr(layer.mlp, "gate", None), (None, "expert groups", "experts")),
                ):
                    if module is not None:
                        hook = partial(self._expect, index, calls)
                        stack.enter_context(module.register_forward_pre_hook(hook))
            stack.enter_context(self)
            yield

    def _expect(self, layer: int, calls: tuple[str | None, ...], *_: object) -> None:
        if self._expected_calls:
            raise RuntimeError("this version of transformers makes its top-k choices differently")
        self._layer, self._expected_calls = layer, list(calls)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        result = func(*args, **(kwargs or {}))
        if func not in (torch.topk, Tensor.topk) or not self._expected_calls:
            return result
        kind = self._expected_calls.pop(0)
        if kind is None:
            return result
        scores, count = args[0], result.indices.shape[-1]
        picks = result.indices.flatten(0, -2)
        if count < scores.shape[-1]:
            picks = self._choose(scores.flatten(0, -2), count, kind)
        if kind == "keys":
            self.choices.keys.setdefault(self._layer, []).append(picks)
        indices = picks.view_as(result.indices)
        return torch.return_types.topk((scores.gather(-1, indices), indices))

    def _choose(self, scores: Tensor, count: int, kind: str) -> Tensor:
        best, picks = scores.topk(count + 1)
        # Masks are -inf, or the lowest finite value of the model's dtype.
        allowed = scores > torch.finfo(torch.float16).min / 2
        rms = (scores.where(allowed, 0).square().sum(-1) / allowed.sum(-1)).sqrt()
        margins = (best[:, -2] - best[:, -1]) / rms
        tied = (allowed.sum(-1) > count) & (margins <= NEAR_TIE_MARGIN)
        for row in tied.nonzero().flatten().tolist():
            choice = Choice(self._first_position + row, self._layer, kind)
            self.choices.near_ties[choice] = float(margins[row])
            if choice in self._flips:
                picks[row, -2] = picks[row, -1]
        return picks[:, :count]
