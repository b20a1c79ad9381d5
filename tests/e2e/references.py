"""transformers' results, computed once for each checkpoint and text and then kept in `.cache`.

`written` is a quantised checkpoint whose rounding of activations the reference is to follow.
"""

import json
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch

from tests.e2e.draft_reference import DraftReference
from tests.stored import digest_of_folder, stored
from vllm_ascend_sfa.tools.reference.logprobs import Reference
from vllm_ascend_sfa.tools.reference.precision import FULL_PRECISION


class _Stored:
    """It loads the model only for a result that is not stored yet."""

    def __init__(self, directory, precision=FULL_PRECISION, written=None):
        self._directory, self._precision, self._written = directory, precision, written
        self._inputs = [digest_of_folder(directory), precision, written and written.digest()]

    @cached_property
    def _reference(self):
        reference = self._load()
        if self._written:
            self._written.add_rounding(reference.model)
        return reference

    def _result(self, question, compute):
        inputs = (self._inputs, question)
        file = stored("references", __name__, inputs, lambda path: torch.save(compute(), path))
        return torch.load(file, weights_only=False)


class StoredReference(_Stored):
    """As much of `Reference` as a comparison uses: its traces have no `selected`."""

    def _load(self):
        return Reference(self._directory, self._precision)

    @property
    def index_topk(self):
        return json.loads(Path(self._directory, "config.json").read_text())["index_topk"]

    def run(self, tokens, flips=()):
        return self._result(
            ("trace", list(tokens), sorted(flips)),
            lambda: replace(self._reference.run(tokens, flips), selected={}),
        )


class StoredDrafts(_Stored):
    """Ask for the longest texts first, since `DraftReference` reuses its work for a prefix."""

    def __init__(self, *args, rotation=None, **options):
        super().__init__(*args, **options)
        self._rotation = rotation
        self._inputs.append(rotation and digest_of_folder(rotation.parent))

    def _load(self):
        return DraftReference(self._directory, self._precision, self._rotation)

    def drafts(self, tokens, count, share_topk=False):
        arguments = list(tokens), count, share_topk
        return self._result(("drafts", arguments), lambda: self._reference.drafts(*arguments))

    def first_logits(self, tokens):
        """Those of the first draft after `tokens`."""
        question = "logits", list(tokens)
        return self._result(question, lambda: self._reference.logits(tokens)[-1].clone())
