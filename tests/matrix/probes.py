"""Seeing that a row's options took effect."""

from tests.e2e.balancing import BalancerProbes
from tests.e2e.expert_ranks import WayProbes
from tests.e2e.token_split import SplitProbes


class MatrixProbes(BalancerProbes, SplitProbes, WayProbes):
    pass
