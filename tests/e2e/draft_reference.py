"""The MTP draft, from transformers' own decoder layer and the conventions of vLLM's DeepSeekMTP."""

import copy
from contextlib import ExitStack
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers import DynamicCache

from vllm_ascend_sfa.tools.reference.logprobs import load_model
from vllm_ascend_sfa.tools.reference.precision import FULL_PRECISION
from vllm_ascend_sfa.tools.reference.rounding import Fp32Accumulation, add_cache_rounding
from vllm_ascend_sfa.tools.reference.windows import add_windows
from vllm_ascend_sfa.tools.tiny_model.model import MTP_FILE

_CHUNK_TOKENS = 128


class DraftReference:
    """Remembers its last sequence, so that calls on prefixes of that one are cheap.

    `rotation` is QuaRot's file, whose `rot.weight` applies to every state that enters.
    """

    def __init__(self, directory, precision=FULL_PRECISION, rotation=None):
        self.model = load_model(directory, precision.dtype, experts_implementation="eager")
        self._index = self.model.config.num_hidden_layers
        self._weights = {
            name.removeprefix(f"model.layers.{self._index}."): tensor
            for name, tensor in load_file(Path(directory, MTP_FILE)).items()
        }
        self._rotation = load_file(rotation)["rot.weight"] if rotation else None
        self._config = _with_one_more_layer(self.model.config)
        self.layer = self._load_layer()
        # The target's forward pass stops before this layer.
        self.model.model.layers.append(self.layer)
        add_cache_rounding(self.model, precision)
        add_windows(self.model, precision)
        self._tokens = []

    @torch.inference_mode()
    def logits(self, tokens):
        """`[len(tokens) - 1, vocabulary]`. Row i, from the target's state at i and token i + 1,
        predicts token i + 2."""
        with Fp32Accumulation():
            self._prefill(list(tokens))
            return self._head(self._states[: len(tokens) - 1])

    @torch.inference_mode()
    def drafts(self, tokens, k, share_topk=False):
        """The k greedy draft tokens after `tokens`, whose last is the one just sampled.

        With `share_topk`, later steps attend to the keys that the first step picked.
        """
        with Fp32Accumulation(), ExitStack() as stack:
            self._prefill(list(tokens))
            rows = len(tokens) - 1
            cache = copy.deepcopy(self._cache)
            if surplus := len(self._states) - rows:
                cache.layers[self._index].crop(-surplus)
            if share_topk:
                picks = self._picks[rows - 1]
                # A short row also picks masked future positions, which later steps would see.
                picks = picks[picks < rows].view(1, 1, -1)
                indexer = self.layer.self_attn.indexer
                stack.enter_context(indexer.register_forward_hook(lambda *_: picks))
            state = self._states[rows - 1 : rows]
            drafts = [int(self._head(state).argmax())]
            for position in range(rows, rows + k - 1):
                state = self._step(drafts[-1:], state, position, cache)
                drafts.append(int(self._head(state).argmax()))
            return drafts

    def _prefill(self, tokens):
        if tokens == self._tokens[: len(tokens)]:
            return
        target_cache = DynamicCache(config=self.model.config)
        self._cache, self._picks, states = DynamicCache(config=self._config), [], []
        with self.layer.self_attn.indexer.register_forward_hook(
            lambda _module, _inputs, picks: self._picks.extend(picks[0])
        ):
            for start in range(0, len(tokens) - 1, _CHUNK_TOKENS):
                chunk = tokens[start : start + _CHUNK_TOKENS + 1]
                target = self.model.model(torch.tensor([chunk[:-1]]), cache=target_cache)
                states.append(
                    self._step(chunk[1:], target.last_hidden_state[0], start, self._cache)
                )
        self._tokens, self._states = tokens, torch.cat(states)

    def _step(self, tokens, previous, start, cache):
        """The draft's states after its final norm, for rows at the positions from `start`."""
        if self._rotation is not None:
            previous = F.linear(previous, self._rotation)
        positions = torch.arange(start, start + len(tokens))
        embedded = self.model.model.embed_tokens(torch.tensor(tokens))
        embedded[positions == 0] = 0
        joined = torch.cat([self._norm("enorm", embedded), self._norm("hnorm", previous)], -1)
        hidden = F.linear(joined, self._weights["eh_proj.weight"])[None]
        causal = torch.arange(start + len(tokens)) <= positions[:, None]
        output = self.layer(
            hidden,
            attention_mask=causal[None, None],
            position_ids=positions[None],
            position_embeddings=self.model.model.rotary_emb(hidden, position_ids=positions[None]),
            cache=cache,
        )
        # GLM's layer also returns its top-k.
        hidden = output[0] if isinstance(output, tuple) else output
        return self._norm("shared_head.norm", hidden[0])

    def _norm(self, name, values):
        weight = self._weights[f"{name}.weight"].to(values.dtype)
        return torch.func.functional_call(self.model.model.norm, {"weight": weight}, values)

    def _head(self, states):
        weight = self._weights.get("shared_head.head.weight", self.model.lm_head.weight)
        return F.linear(states, weight.to(states.dtype)).float()

    def _load_layer(self):
        last = self.model.model.layers[-1]
        layer = type(last)(self._config, self._index).eval()

        def experts(name):
            count = self._config.n_routed_experts
            return torch.stack(
                [self._weights[f"mlp.experts.{each}.{name}.weight"] for each in range(count)]
            )

        weights = self._weights | {
            "mlp.experts.gate_up_proj": torch.cat([experts("gate_proj"), experts("up_proj")], 1),
            "mlp.experts.down_proj": experts("down_proj"),
        }
        # transformers keeps a few weights in fp32 in a 16-bit model.
        dtypes = {
            name: tensor.dtype
            for each in self.model.model.layers
            for name, tensor in each.state_dict().items()
        }
        loaded = {
            name: weights[name].to(dtypes.get(name, self.model.dtype))
            for name in layer.state_dict()
        }
        layer.load_state_dict(loaded, assign=True)
        return layer


def _with_one_more_layer(config):
    config = copy.deepcopy(config)
    config.num_hidden_layers += 1
    config.mlp_layer_types = [*config.mlp_layer_types, "sparse"]
    config.layer_types = [*config.layer_types, config.layer_types[-1]]
    if hasattr(config, "indexer_types"):
        config.indexer_types = [*config.indexer_types, "full"]
    return config
