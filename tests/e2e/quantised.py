"""Judging an engine on a quantised checkpoint, and looking inside its layers."""

from statistics import median

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from vllm.model_executor.layers.linear import RowParallelLinear

from tests.e2e.draft_reference import DraftReference
from tests.e2e.engines import DRAFT_STEPS, replays, standard_prompts
from tests.e2e.probes import WorkerProbes
from vllm_ascend_sfa.tools.comparison.compare import FP32_TOLERANCE, ROUNDING_ALLOWANCE
from vllm_ascend_sfa.tools.comparison.recording import run_engine
from vllm_ascend_sfa.tools.reference.precision import Precision
from vllm_ascend_sfa.tools.tiny_model.model import MTP_FILE

PROBES = {"worker_extension_cls": "tests.e2e.quantised.LayerProbes"}


def probe_input(width):
    return torch.randn(3, width, generator=torch.Generator().manual_seed(0))


class LayerProbes(WorkerProbes):
    @torch.inference_mode()
    def linear_output(self, name):
        """How many ranks share a linear layer, and this one's result before any sum."""
        layer = self.model_runner.model.get_submodule(name)
        x = probe_input(layer.input_size).to(self.device, layer.params_dtype)
        if isinstance(layer, RowParallelLinear):
            x = x.chunk(layer.tp_size, 1)[layer.tp_rank]
        return layer.tp_size, layer.quant_method.apply(layer, x).tolist()


class RotatedDraft(DraftReference):
    """Applies `rot.weight`, if there is one, to every state that enters, and has its own head."""

    def __init__(self, written, precision):
        super().__init__(written.dequantised, precision)
        file = written.directory / "rot.safetensors"
        self._rotation = load_file(file)["rot.weight"] if file.exists() else None
        head = f"model.layers.{self._index}.shared_head.head.weight"
        self.model.lm_head.weight.data.copy_(load_file(written.dequantised / MTP_FILE)[head])

    def _step(self, tokens, previous, start, cache):
        if self._rotation is not None:
            previous = F.linear(previous, self._rotation)
        return super()._step(tokens, previous, start, cache)


def assert_matches_dequantised(llm, written):
    recordings = run_engine(llm, standard_prompts(llm))
    report = written.compare(recordings, Precision.of_engine(llm))
    assert report.passed, f"\n{report}"
    assert replays(llm) > 0
    return recordings


def proposals_along(llm, recordings):
    """{the tokens so far: (the draft tokens, any eager first logits)}, since `record_drafts`."""
    proposals = (each for rank in llm.collective_rpc("recorded_drafts") for each in rank)
    return {
        tuple(tokens): (drafts, logits and torch.tensor(logits))
        for tokens, drafts, logits in proposals
        if any(tokens == each.tokens[: len(tokens)] for each in recordings)
    }


def assert_drafts_match_dequantised(llm, written, proposals):
    """Logits within what rounding explains, and the drafts as in `tests.e2e.drafts`."""
    precision = Precision.of_engine(llm)
    exact, rounded = (RotatedDraft(written, p) for p in (precision.without_rounding(), precision))
    written.add_rounding(rounded.model)
    errors, expected, equal = [], [], 0
    # The longest first, since a reference reuses its work for a prefix.
    for tokens, (drafts, logits) in sorted(proposals.items(), reverse=True):
        equal += exact.drafts(list(tokens), DRAFT_STEPS) == drafts
        if logits is not None:
            wanted = exact.logits(tokens)[-1]
            errors.append((logits - wanted).abs().max())
            expected.append((rounded.logits(tokens)[-1] - wanted).abs().max())
    assert median(errors) <= max(ROUNDING_ALLOWANCE * median(expected), FP32_TOLERANCE)
    assert equal >= (0.7 if precision.rounds or written.rounding else 1) * len(proposals)
