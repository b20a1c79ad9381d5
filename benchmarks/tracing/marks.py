"""What both plugins' workers add to the trace."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch

runtime = ctypes.CDLL("libascendcl.so")


def note(text: str) -> None:
    runtime.dry_note(text.encode())


@contextmanager
def with_values() -> Iterator[None]:
    with patch.dict(os.environ):
        del os.environ["DRY_NPU_NO_VALUES"]
        yield


class MarksSteps:
    """A mixin for a worker."""

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        note(f"rank {self.rank}")
        for name, module in self.model_runner.get_model().named_modules():
            if type(module).__name__.endswith("DecoderLayer"):
                _mark_layer(module, name.rpartition(".")[2])

    def execute_model(self, scheduled: Any) -> Any:
        note(f"step {scheduled.total_num_scheduled_tokens}")
        return super().execute_model(scheduled)


def _mark_layer(layer: torch.nn.Module, index: str) -> None:
    layer.register_forward_pre_hook(lambda *_: note(f"layer {index}"))
    layer.register_forward_hook(lambda *_: note("layer"))
