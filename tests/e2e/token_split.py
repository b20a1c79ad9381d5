"""Seeing that an engine's prefills are split by token."""

from contextlib import contextmanager

from vllm.distributed.parallel_state import get_tp_group

from tests.e2e.engines import config_of
from tests.e2e.probes import WorkerProbes

SPLIT_PROBES = {"worker_extension_cls": "tests.e2e.token_split.SplitProbes"}


def split(**additional):
    return SPLIT_PROBES | {"additional_config": {"enable_dsa_cp": True} | additional}


class SplitProbes(WorkerProbes):
    def record_queries(self):
        """Start keeping, for each eager attention, its step's tokens and its query's shape."""
        self._queries = set()

        def keep(layer, arguments):
            step, (rows, heads, _) = layer.step_metadata(), arguments[0].shape
            share = step.token_share
            self._queries.add(
                (share.tokens if share else rows, rows, heads, bool(step.split_decodes))
            )

        for layer in self._layers("main"):
            layer.register_forward_pre_hook(keep)

    def recorded_queries(self):
        return get_tp_group().world_size, sorted(self._queries)


@contextmanager
def assert_splits(llm):
    """Every step that is larger than decodes can be gives each token to one TP rank.

    It yields a list, which afterwards has (tokens, whether DCP decodes took part) of split steps.
    """
    config, steps = config_of(llm), []
    all_heads, parallel = config.model_config.hf_config.num_attention_heads, config.parallel_config
    holders = parallel.data_parallel_size * parallel.prefill_context_parallel_size
    decodes = config.scheduler_config.max_num_seqs * (1 + config.num_speculative_tokens)
    largest_unsplit = max(decodes, 64 // holders if holders > 1 else 0)
    llm.collective_rpc("record_queries")
    yield steps
    for ranks, queries in llm.collective_rpc("recorded_queries"):
        for tokens, rows, heads, with_decodes in queries:
            if heads == all_heads:
                assert rows == -(-tokens // ranks)
                steps.append((tokens, with_decodes))
            else:
                assert tokens <= largest_unsplit
    assert steps
