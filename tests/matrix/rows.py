"""Engine settings in which every two values that can go together appear together."""

import itertools
import random

FACTORS = {
    "Model": ("V3.2", "GLM"),
    "TP": (1, 2),
    "PCP": (1, 2),
    "DCP": (1, 2, 4),
    "PP": (1, 2),
    "DP": (1, 2),
    "EP": (False, True),
    "DSA-CP": (False, True),
    "Interleave": (1, 128),
    "Main": ("auto", "int8", "fp8"),
    "Indexer": ("auto", "int8", "fp8"),
    "MTP": (False, True),
    "Graphs": (False, True),
    "Prefix": (False, True),
    "Windows": (False, True),
}
MOST_RANKS = 8  # the fewest with which DCP 4 can meet PP or DP


def ranks(row):
    return row["TP"] * row["PCP"] * row["PP"] * row["DP"]


def is_valid(row):
    """vLLM's rule for DCP. DSA-CP and the interleave must have something to divide."""
    tp, pcp, dcp = row["TP"], row["PCP"], row["DCP"]
    divides = tp % dcp == 0 if pcp == 1 else dcp in (1, pcp, tp * pcp)
    has_effect = (tp > 1 or not row["DSA-CP"]) and (dcp > 1 or row["Interleave"] == 1)
    return divides and has_effect and ranks(row) <= MOST_RANKS


def pairs(row):
    return set(itertools.combinations(row.items(), 2))


def valid_rows():
    rows = (dict(zip(FACTORS, each, strict=True)) for each in itertools.product(*FACTORS.values()))
    return list(filter(is_valid, rows))


def covering_rows():
    """Greedily, with ties going to the row with fewer ranks."""
    candidates = valid_rows()
    missing = set().union(*map(pairs, candidates))
    sample = [(row, pairs(row)) for row in random.Random(0).sample(candidates, 8000)]
    chosen = []
    while missing:
        row, covered = max(sample, key=lambda each: (len(each[1] & missing), -ranks(each[0])))
        assert covered & missing
        chosen.append(row)
        missing -= covered
    return sorted(chosen, key=ranks)
