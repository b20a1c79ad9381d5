"""Seeing that a row's options took effect."""

from tests.e2e.balancing import BalancerProbes
from tests.e2e.token_split import SplitProbes
from vllm_ascend_sfa.moe.block import MoEBlock


class MatrixProbes(BalancerProbes, SplitProbes):
    def ways_taken(self):
        modules = self.model_runner.get_model().modules()
        return [way for each in modules if isinstance(each, MoEBlock) for way in each.ways_taken]
