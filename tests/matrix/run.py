"""`make matrix`: run every row against transformers, and write the table in the docs."""

import re
import sys
import tempfile
import traceback
from contextlib import ExitStack
from pathlib import Path

import tests.conftest  # noqa: F401  (the environment must be set before vLLM is imported)
from tests.e2e.balancing import balancing, rearranging
from tests.e2e.drafts import assert_drafts_match_reference, draft_replays, run_with_drafts
from tests.e2e.engines import (
    assert_matches_transformers,
    engine,
    layout,
    mtp,
    replays,
    standard_prompts,
)
from tests.e2e.token_split import assert_splits
from tests.matrix.rows import FACTORS, covering_rows
from vllm_ascend_sfa.tools.tiny_model.model import TinyModel

PAGE = Path(__file__).resolve().parents[2] / "docs" / "combinations.md"
ARCHITECTURES = {"V3.2": "deepseek_v32", "GLM": "glm_moe_dsa"}
WAYS = {"dispatch": "dispatched", "all_to_all": "all_to_all"}


def options_of(row):
    extra = {"enable_dsa_cp": row["DSA-CP"]}
    if row["Windows"]:
        extra["max_attention_window"] = [150, 0, 120]
    if row["Exchange"] in WAYS:
        extra["expert_exchange"] = row["Exchange"]
    if row["Sharded head"]:
        tables = "lmhead_tensor_parallel_size", "embedding_tensor_parallel_size"
        extra["finegrained_tp_config"] = dict.fromkeys(tables, row["DP"])
    return {
        **(balancing(num_redundant_experts=8) if row["EPLB"] else {}),
        **layout(*(row[name] for name in ("TP", "PCP", "DCP", "EP", "Interleave", "PP", "DP"))),
        **(mtp() if row["MTP"] else {}),
        "kv_cache_dtype": row["Main"],
        "attention_config": {"indexer_kv_dtype": row["Indexer"]},
        "enforce_eager": not row["Graphs"],
        "enable_prefix_caching": row["Prefix"],
        "additional_config": extra,
        "worker_extension_cls": "tests.matrix.probes.MatrixProbes",
    }


def check(row, directory):
    model = TinyModel(ARCHITECTURES[row["Model"]], mtp=row["MTP"]).write(directory)
    with engine(model, **options_of(row)) as llm, ExitStack() as watching:
        if row["DSA-CP"]:
            watching.enter_context(assert_splits(llm))
        if row["EPLB"]:
            watching.enter_context(rearranging(llm, every=6, random_loads=True))
        if row["MTP"]:
            assert_drafts_match_reference(llm, run_with_drafts(llm))
            assert (min(draft_replays(llm)) > 0) == row["Graphs"]
        else:
            assert_matches_transformers(llm)
        assert (replays(llm) > 0) == row["Graphs"]
        if row["Prefix"]:
            # Without prompt logprobs, vLLM serves the prompts that it has just seen from its cache.
            assert_matches_transformers(llm, standard_prompts(llm), prompt_logprobs=False)
        if row["EPLB"]:
            assert all(llm.collective_rpc("moved_layers"))
        if way := WAYS.get(row["Exchange"]):
            assert all(way in taken for taken in llm.collective_rpc("ways_taken"))


def result_of(row):
    print(f"Matrix row: {row}", flush=True)
    try:
        with tempfile.TemporaryDirectory() as directory:
            check(row, directory)
    except Exception:
        traceback.print_exc()
        return "FAILED"
    return "pass"


def table(results):
    def line(cells):
        marks = ["yes" if cell is True else "" if cell is False else str(cell) for cell in cells]
        return f"| {' | '.join(marks)} |\n"

    rows = [[*row.values(), result] for row, result in results]
    return (
        line([*FACTORS, "Result"]) + "|---" * (len(FACTORS) + 1) + "|\n" + "".join(map(line, rows))
    )


def main():
    results = [(row, result_of(row)) for row in covering_rows()]
    text = table(results)
    print(text)
    PAGE.write_text(re.sub(r"(?m)^\| Model \|.*\n(\|.*\n)*", text, PAGE.read_text(), count=1))
    return any(result != "pass" for _, result in results)


if __name__ == "__main__":
    sys.exit(main())
