"""Judging an engine on a quantised checkpoint, and looking inside its layers."""

from statistics import median

import torch
from vllm.model_executor.layers.linear import RowParallelLinear

from tests.e2e.engines import DRAFT_STEPS, replays, standard_prompts
from tests.e2e.probes import WorkerProbes
from tests.e2e.references import StoredDrafts, StoredReference
from vllm_ascend_sfa.tools.comparison.compare import (
    FP32_TOLERANCE,
    ROUNDING_ALLOWANCE,
    compare_with_rounding,
)
from vllm_ascend_sfa.tools.comparison.recording import run_engine
from vllm_ascend_sfa.tools.reference.precision import Precision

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


def assert_matches_dequantised(llm, written):
    """The engine may differ from exact transformers by what rounding explains."""
    recordings, precision = run_engine(llm, standard_prompts(llm)), Precision.of_engine(llm)
    exact = StoredReference(written.dequantised, precision.without_rounding())
    rounded = StoredReference(written.dequantised, precision, written)
    report = compare_with_rounding(exact, rounded, recordings)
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
    file = written.directory / "rot.safetensors"
    rotation = file if file.exists() else None
    exact = StoredDrafts(written.dequantised, precision.without_rounding(), rotation=rotation)
    rounded = StoredDrafts(written.dequantised, precision, written, rotation=rotation)
    errors, expected, equal = [], [], 0
    for tokens, (drafts, logits) in sorted(proposals.items(), reverse=True):
        equal += exact.drafts(tokens, DRAFT_STEPS) == drafts
        if logits is not None:
            wanted = exact.first_logits(tokens)
            errors.append((logits - wanted).abs().max())
            expected.append((rounded.first_logits(tokens) - wanted).abs().max())
    assert median(errors) <= max(ROUNDING_ALLOWANCE * median(expected), FP32_TOLERANCE)
    assert equal >= (0.7 if precision.rounds or written.rounding else 1) * len(proposals)
