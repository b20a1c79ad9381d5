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
    "Exchange": ("auto", "dispatch", "all_to_all"),
    "EPLB": (False, True),
    "DSA-CP": (False, True),
    "Sharded head": (False, True),
    "Interleave": (1, 128),
    "Main": ("auto", "int8", "fp8"),
    "Indexer": ("auto", "int8", "fp8"),
    "MTP": (False, True),
    "Graphs": (False, True),
    "Prefix": (False, True),
    "Windows": (False, True),
}
FREE = ("Model", "Main", "Indexer", "MTP", "Graphs", "Prefix", "Windows")
MOST_RANKS = 8  # the fewest with which DCP 4 can meet PP or DP


def ranks(row):
    return row["TP"] * row["PCP"] * row["PP"] * row["DP"]


def is_valid(row):
    """vLLM's rule for DCP. The other options must have something to divide."""
    tp, pcp, dcp = row["TP"], row["PCP"], row["DCP"]
    divides = tp % dcp == 0 if pcp == 1 else dcp in (1, pcp, tp * pcp)
    holders = pcp * row["DP"]
    have_effect = (
        tp > 1 or not row["DSA-CP"],
        dcp > 1 or row["Interleave"] == 1,
        row["DP"] > 1 or not row["Sharded head"],
        (row["EP"] and holders > 1) or row["Exchange"] == "auto",
        (row["EP"] and holders * tp > 1) or not row["EPLB"],
    )
    return divides and all(have_effect) and ranks(row) <= MOST_RANKS


def pairs(row):
    return set(itertools.combinations(row.items(), 2))


def valid_rows():
    """Every valid layout, several times over, with the factors that fit any layout drawn by lot."""
    lots = random.Random(0)
    choices = [[None] if name in FREE else values for name, values in FACTORS.items()]
    layouts = (dict(zip(FACTORS, each, strict=True)) for each in itertools.product(*choices))
    return [
        row | {name: lots.choice(FACTORS[name]) for name in FREE}
        for row in filter(is_valid, layouts)
        for _ in range(16)
    ]


def covering_rows():
    """Greedily, with ties going to the row with fewer ranks."""
    candidates = [(row, pairs(row)) for row in valid_rows()]
    missing = set().union(*(covered for _, covered in candidates))
    chosen = []
    while missing:
        row, covered = max(candidates, key=lambda each: (len(each[1] & missing), -ranks(each[0])))
        chosen.append(row)
        missing -= covered
    return sorted(chosen, key=ranks)
