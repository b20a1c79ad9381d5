"""Writes a tiny model again in each quantised format, from the formats' definitions.

It shares no code with the loader. Beside each checkpoint goes a float one with the dequantised
weights, which is what transformers reads.
"""

import hashlib
import json
import shutil
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch.overrides import TorchFunctionMode

from tests.stored import digest_of_folder
from vllm_ascend_sfa.tools.tiny_model.model import MTP_FILE

_SOURCE = Path(__file__).read_bytes()
DESCRIPTION = "quant_model_description.json"
FLOAT, STATIC, DYNAMIC, INT4, FP8 = "FLOAT", "W8A8", "W8A8_DYNAMIC", "W4A8_DYNAMIC", "FP8"

# A recipe maps patterns to schemes, and the first match wins. MTP is the draft layer's prefix.
_NEVER = dict.fromkeys(["*kv_b_proj", "*.wk", "*weights_proj", "*.gate"], FLOAT)
_W8A8 = {"*self_attn*": STATIC, "*mlp*": DYNAMIC}
_W4A8 = {"*mlp.experts.*": INT4, "*self_attn*": DYNAMIC, "*mlp*": DYNAMIC}
RECIPES = {
    "v32-w8a8": _NEVER | {"*wq_b": FLOAT} | _W8A8,
    "v32-w4a8": _NEVER
    | {"*q_a_proj": FLOAT, "*kv_a_proj*": FLOAT, "*wq_b": FLOAT, "MTP.mlp.experts.*": DYNAMIC}
    | _W4A8,
    "glm5-w8a8": _NEVER | _W8A8,
    "glm51-w8a8": _NEVER | {"MTP.*": FLOAT} | _W8A8,
    "glm5-w4a8": _NEVER | {"MTP.*": FLOAT} | _W4A8,
    "fp8": {"*weights_proj": FLOAT, "*.gate": FLOAT, "*self_attn*": FP8, "*mlp*": FP8},
}
FP8_CONFIG = {
    "activation_scheme": "dynamic",
    "fmt": "e4m3",
    "quant_method": "fp8",
    "scale_fmt": "ue8m0",
    "weight_block_size": [128, 128],
}


def mixed(exceptions, recipe):
    """A recipe with other schemes for some patterns."""
    first = _NEVER | exceptions
    return first | {key: scheme for key, scheme in RECIPES[recipe].items() if key not in first}


def scheme_of(recipe, name, shape, num_layers):
    if len(shape) != 2 or not name.endswith(".weight"):
        return FLOAT
    module = name.removesuffix(".weight").replace(f"model.layers.{num_layers}.", "MTP.")
    return next((scheme for key, scheme in recipe.items() if fnmatch(module, key)), FLOAT)


@dataclass(frozen=True)
class Written:
    """`rounding` has, for each quantised matrix, what happens to its input."""

    directory: Path
    dequantised: Path
    rounding: dict
    requantised: bool

    def digest(self):
        """Of the checkpoint, and of this file's rules for rounding."""
        return digest_of_folder(self.directory), hashlib.sha256(_SOURCE).hexdigest()

    def add_rounding(self, model):
        """Make transformers, on the dequantised weights, round to int8 where an engine must."""
        for name, module in model.named_modules():
            if name in self.rounding:
                module.register_forward_pre_hook(lambda _, x, f=self.rounding[name]: f(x[0]))
            elif f"{name}.0.up_proj" in self.rounding:
                module.forward = _with_rounded_inputs(module.forward)
            else:
                continue
            for weight in module.parameters() if self.requantised else ():
                weight.data = round_per_token(weight.data)


class _RoundedInputs(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is F.linear:
            args = (round_per_token(args[0]), *args[1:])
        return func(*args, **(kwargs or {}))


def _with_rounded_inputs(forward):
    def rounded(*args, **kwargs):
        with _RoundedInputs():
            return forward(*args, **kwargs)

    return rounded


def round_per_token(x):
    steps, scales = _per_row(x.float(), 127)
    return (steps * scales).to(x.dtype)


@dataclass(frozen=True)
class Calibration:
    step: float
    zero_point: int

    def __call__(self, x):
        steps = (x.float() / self.step + self.zero_point).round().clamp(-128, 127)
        return ((steps - self.zero_point) * self.step).to(x.dtype)


def calibration_of(module):
    """A range that the tiny model's activations seldom leave, well off centre."""
    low, high = (-3.0, 4.5) if module.endswith(("o_proj", "down_proj")) else (-6.0, 4.5)
    step = float(torch.tensor((high - low) / 255))
    return Calibration(step, round(-low / step) - 128)


def _per_row(values, limit):
    largest = values.abs().amax(-1, keepdim=True).clamp_min(1e-30)
    scales = largest / torch.full_like(largest, limit)
    return (values / scales).round(), scales


def quantise(scheme, module, weight, calibrate=calibration_of, scale_bits=False):
    """One matrix's tensors on disk, its dequantised values, and the rounding of its input."""
    weight = weight.float()
    if scheme == FP8:
        return *_fp8_blocks(weight), round_per_token
    steps, scales = _per_row(weight, 7 if scheme == INT4 else 127)
    tensors, rounding = {"weight": steps.to(torch.int8)}, round_per_token
    if scheme == STATIC:
        rounding = calibrate(module)
        deq_scale = rounding.step * scales[:, 0]
        tensors |= {
            "input_scale": torch.tensor([rounding.step]),
            "input_offset": torch.tensor([float(rounding.zero_point)]),
            "deq_scale": deq_scale.view(torch.int32).long() if scale_bits else deq_scale,
            "quant_bias": (-rounding.zero_point * steps.sum(1)).int(),
        }
    else:
        tensors |= {"weight_scale": scales, "weight_offset": torch.zeros_like(scales)}
    if scheme == INT4:
        slices = 16 if module.endswith("down_proj") else 1
        tensors["weight"] = tensors["weight"][1::2] << 4 | tensors["weight"][::2] & 0xF
        tensors["scale_bias"] = 8 * (steps * scales).unflatten(1, (slices, -1)).sum(2)
    return tensors, steps * scales, rounding


def _fp8_blocks(weight):
    rows, columns = weight.shape
    blocks = F.pad(weight, (0, -columns % 128, 0, -rows % 128))
    blocks = blocks.unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    # Random weights give every block the same scale, which would hide a mix-up between blocks.
    scales *= 1 + torch.arange(scales.numel()).view_as(scales) % 5
    codes = (blocks / scales).to(torch.float8_e4m3fn)

    def matrix(each):
        return each.flatten(2).flatten(0, 1)[:rows, :columns].contiguous()

    tensors = {"weight": matrix(codes), "weight_scale_inv": scales[:, 0, :, 0].contiguous()}
    return tensors, matrix(codes.float() * scales)


def read_weights(directory):
    files = sorted(Path(directory).glob("*.safetensors"))
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def write_checkpoint(source, directory, recipe, quarot=False, indexer_c8=(), **options):
    """The tiny model in `source` by a recipe or a recipe's name. Options go to `quantise`."""
    recipe = RECIPES[recipe] if isinstance(recipe, str) else recipe
    config = json.loads((source / "config.json").read_text())
    layers, weights = config["num_hidden_layers"], read_weights(source)
    rotation = _rotate(weights, layers) if quarot else None
    stored, description, rounding = {}, {}, {}
    for name, weight in list(weights.items()):
        scheme, module = scheme_of(recipe, name, weight.shape, layers), name.removesuffix(".weight")
        tensors = {name: weight}
        if scheme != FLOAT:
            parts, weights[name], rounding[module] = quantise(scheme, module, weight, **options)
            tensors = {f"{module}.{part}": tensor for part, tensor in parts.items()}
            if module.endswith(("kv_b_proj", ".wk")):
                del rounding[module]  # the engine multiplies by these in floats
        stored |= tensors
        description |= dict.fromkeys(tensors, scheme)

    is_fp8 = FP8 in recipe.values()
    written = Written(directory / "quantised", directory / "dequantised", rounding, is_fp8)
    for each in (written.directory, written.dequantised):
        shutil.copytree(source, each, ignore=shutil.ignore_patterns("*.safetensors"))
    draft = {n: weights.pop(n) for n in list(weights) if n.startswith(f"model.layers.{layers}.")}
    save_file(weights, written.dequantised / "model.safetensors", {"format": "pt"})
    if draft:
        save_file(draft, written.dequantised / MTP_FILE)
    if is_fp8:
        _write_json(written.directory / "config.json", config | {"quantization_config": FP8_CONFIG})
        _write_shards(written.directory, "model", stored)
    else:
        _write_modelslim(written.directory, stored, description, rotation, indexer_c8)
    return written


def _write_modelslim(directory, stored, description, rotation, indexer_c8):
    description |= {"version": "1.0.0", "model_quant_type": STATIC, "group_size": 0}
    description |= {"metadata": {}, "optional": {}}
    for layer in indexer_c8:
        indexer = f"model.layers.{layer}.self_attn.indexer"
        description |= {f"{indexer}.quant_type": "INT8_DYNAMIC", f"{indexer}.k_rot": FLOAT}
        description["indexer_quant_type"] = "INT8_DYNAMIC"
        stored[f"{indexer}.k_rot"] = torch.eye(128, dtype=torch.bfloat16)
    others = {}
    if rotation is not None:
        save_file({"rot.weight": rotation}, directory / "rot.safetensors")
        description["is_rot_used"], others["rot.weight"] = True, "rot.safetensors"
    _write_shards(directory, "quant_model_weights", stored, others)
    _write_json(directory / DESCRIPTION, description)


def _write_shards(directory, stem, stored, others=()):
    """Neighbouring tensors go to different files, so every matrix is split from a scale."""
    names, files = list(stored), dict(others)
    for shard in range(2):
        file = f"{stem}-{shard + 1:05}-of-00002.safetensors"
        save_file({name: stored[name] for name in names[shard::2]}, directory / file)
        files |= dict.fromkeys(names[shard::2], file)
    _write_json(directory / f"{stem}.safetensors.index.json", {"weight_map": files})


def _write_json(path, content):
    path.write_text(json.dumps(content, indent=2))


# Each norm on the residual stream, and the matrices that read its output.
_READERS = {
    "input_layernorm": ("q_a_proj", "kv_a_proj_with_mqa", "wk", "weights_proj"),
    "post_attention_layernorm": ("gate", "gate_proj", "up_proj"),
    "shared_head.norm": ("head",),
}


def _rotate(weights, num_layers):
    """QuaRot: fold the residual stream's norms into their readers, and turn the stream by Q.

    The model computes the same function afterwards. Returns `rot.weight`.
    """
    old = {name: tensor.float() for name, tensor in weights.items()}
    final_norm, draft = old["model.norm.weight"], f"model.layers.{num_layers}"
    generator = torch.Generator().manual_seed(0)
    q = torch.linalg.qr(torch.randn(len(final_norm), len(final_norm), generator=generator)).Q
    for name, weight in old.items():
        kind, layer = name.split(".")[-2], ".".join(name.split(".")[:3])
        norm = next((norm for norm, readers in _READERS.items() if kind in readers), None)
        if weight.dim() == 1:
            if kind in ("norm", "enorm", "hnorm", *_READERS):
                weights[name] = torch.ones_like(weight)
        elif norm:
            weights[name] = weight * old[f"{layer}.{norm}.weight"] @ q
        elif kind == "lm_head":
            weights[name] = weight * final_norm @ q
        elif kind == "embed_tokens":
            weights[name] = weight @ q
        elif kind in ("o_proj", "down_proj"):
            weights[name] = q.T @ weight
        elif kind == "eh_proj":
            norms = torch.cat([old[f"{draft}.enorm.weight"], old[f"{draft}.hnorm.weight"]])
            weights[name] = q.T @ (weight * norms) @ torch.block_diag(q, q)
    return (q.T * final_norm @ q).contiguous()
