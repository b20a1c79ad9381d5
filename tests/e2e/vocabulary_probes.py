"""Worker methods for the tests of a sharded LM head and embedding."""

import torch

from tests.e2e.probes import WorkerProbes
from vllm_ascend_sfa.layers.head import head_ranks

_TABLES = ("embed_tokens.weight", "head.weight")


class VocabularyProbes(WorkerProbes):
    def _tables(self, models):
        named = torch.nn.ModuleList(filter(None, models)).named_parameters()
        return {name: each for name, each in named if name.endswith(_TABLES)}

    def table_sizes(self):
        """The values in the storage of each distinct embedding and head, the draft's too."""
        tables = self._tables([self.model_runner.get_model(), self.model_runner.get_draft_model()])
        return {
            name: each.untyped_storage().nbytes() // each.itemsize for name, each in tables.items()
        }

    def erase_tables(self):
        for table in self._tables([self.model_runner.get_model()]).values():
            table.data.zero_()

    def count_host_questions(self):
        ranks, self._questions = head_ranks(self.vllm_config), 0

        def counted(own_rows):
            self._questions += 1
            return type(ranks).ask_for_most(ranks, own_rows)

        ranks.ask_for_most = counted

    def host_questions(self):
        del head_ranks(self.vllm_config).ask_for_most
        return self._questions
