"""Everything but the prompt that decides the values in an engine's cache rows.

Where those rows lie is left out: engines of any layout can use each other's.

The pool's keys hold a hash of these facts, so their names, `ModelSpec`'s fields and the way in
which weights are sampled are part of its stored format.
"""

import hashlib
import json
import sys
from collections.abc import Mapping
from dataclasses import asdict
from functools import cache
from pathlib import Path

from safetensors import SafetensorError, safe_open
from vllm.config import ModelConfig, VllmConfig
from vllm.transformers_utils.repo_utils import try_get_local_file

from vllm_ascend_sfa.models import model_spec
from vllm_ascend_sfa.settings.layers import layer_specs
from vllm_ascend_sfa.settings.parsed import settings_of

Identity = dict[str, str]
"""Facts by the names under which a user is told that they differ."""

# They change every row, and `ModelSpec` has no use for them.
_MORE_CONFIG_KEYS = ("model_type", "rms_norm_eps", "routed_scaling_factor")
_SAMPLED_BYTES = 4096


def engine_identity(config: VllmConfig) -> Identity:
    """The same on every rank and in the scheduler, and wherever the checkpoint's folder is."""
    model, keys = config.model_config, config.model_config.hf_text_config
    shape = asdict(model_spec(config)) | {
        key: getattr(keys, key, None) for key in _MORE_CONFIG_KEYS
    }
    # Building the model renames the rope's type, in the ranks only. `has_yarn` stands for it.
    rope = keys.rope_parameters
    shape |= {f"rope {name}": rope[name] for name in sorted(rope.keys() - {"rope_type", "type"})}
    facts = {
        f"the model's {name}": json.dumps(value, default=sorted) for name, value in shape.items()
    }
    facts["the weights' fingerprint"] = _weights(config, model)
    facts["--dtype"] = str(model.dtype).removeprefix("torch.")
    if (draft := config.speculative_config) is not None:
        facts["the MTP draft (--speculative-config)"] = _weights(config, draft.draft_model_config)
    for layer in layer_specs(config):
        facts[f"the main cache format of layer {layer.index}"] = layer.main_format.name
        if layer.has_indexer:
            facts[f"the indexer cache format of layer {layer.index}"] = layer.indexer_format.name
        # As the user set it: a window beyond one engine's longest context may be within another's.
        window = settings_of(config).window(layer.index, sys.maxsize)
        facts[f"the attention window of layer {layer.index}"] = str(window or "unlimited")
    return facts


def first_difference(ours: Mapping[str, str], theirs: Mapping[str, str]) -> str | None:
    """Why an engine cannot use the other's rows. The other may have a draft that it lacks."""
    for name, value in ours.items():
        if theirs.get(name) != value:
            return f"{name} is {value} here and {theirs.get(name, 'absent')} there"
    return None


def _weights(config: VllmConfig, model: ModelConfig) -> str:
    if config.load_config.load_format == "dummy":
        return "dummy"
    folder = Path(model.model)
    if not folder.is_dir():
        cached = try_get_local_file(model.model, "config.json", model.revision)
        folder = cached.parent if isinstance(cached, Path) else folder
    # Weights that are streamed from elsewhere are known only by their name.
    return _fingerprint(folder) or f"{model.model_weights or model.model}@{model.revision}"


@cache
def _fingerprint(folder: Path) -> str | None:
    """A hash of the middle of each tensor, with expert 0 for all the routed experts of its layer.

    That tells fine-tunes and quantisations of one model apart, for a few megabytes of reading.
    """
    samples: dict[str, bytes] = {}
    for path in sorted(folder.glob("[!.]*.safetensors")):
        samples |= _samples(path)
    digest = hashlib.sha256()
    for name in sorted(samples):
        digest.update(name.encode() + samples[name])
    return digest.hexdigest()[:16] if samples else None


def _samples(path: Path) -> dict[str, bytes]:
    try:
        safe_open(path, "pt")
    except (SafetensorError, OSError):
        return {}  # a stray file: the loader refuses any such that it needs
    samples = {}
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        for name, tensor in json.loads(file.read(header_bytes)).items():
            if name != "__metadata__" and (".experts." not in name or ".experts.0." in name):
                first, end = tensor["data_offsets"]
                count = min(end - first, _SAMPLED_BYTES)
                file.seek(8 + header_bytes + (first + end - count) // 2)
                samples[name] = file.read(count)
    return samples
