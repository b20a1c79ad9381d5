"""The torch binding, compiled against torch_npu's real headers and run on the host model.

Its operators are renamed `ascend_sfa_binding::`, since other tests define `ascend_sfa::` in this
process. CPU tensors reach its NPU functions by a redispatch to their dispatch key.
"""

import ctypes
import subprocess
from pathlib import Path

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from tests.kernels import build
from tests.kernels.cases import (
    INDEXER,
    KERNELS,
    MAIN,
    differing_bytes,
    make_arguments,
    mixed_slots,
    plain_write,
    portable_result,
)
from tests.kernels.host_library import host_kernel
from tests.vendor_wheel import torch_npu_root

TORCH_DIR = Path(torch.__file__).parent
NAMESPACE = "ascend_sfa_binding"
NPU_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.PrivateUse1)

each_kernel = pytest.mark.parametrize("kernel", KERNELS)


def compile_against_torch_npu(source: Path) -> Path:
    npu_dir = torch_npu_root() / "torch_npu"
    includes = [
        TORCH_DIR / "include",
        TORCH_DIR / "include/torch/csrc/api/include",
        npu_dir / "include",
        npu_dir / "include/third_party/acl/inc",
    ]
    flags = ["-std=c++20", f"-DTESTED_WITH_TORCH={torch.__version__}"]
    return build.compile_object(source, [*flags, *(f"-isystem{path}" for path in includes)])


def symbols(path: Path, *options: str) -> set[str]:
    listing = subprocess.run(["nm", *options, path], capture_output=True, text=True, check=True)
    return {line.split()[-1].split("@")[0] for line in listing.stdout.splitlines()}


@pytest.fixture(scope="module")
def binding_object(tmp_path_factory):
    text = (build.KERNEL_DIR / "torch_binding.cpp").read_text()
    source = tmp_path_factory.mktemp("binding") / "torch_binding.cpp"
    source.write_text(text.replace('"ascend_sfa"', f'"{NAMESPACE}"'))
    return compile_against_torch_npu(source)


@pytest.fixture(scope="module")
def library(binding_object):
    sources = sorted(build.KERNEL_DIR.glob("*.asc"))
    objects = [
        binding_object,
        compile_against_torch_npu(build.HARNESS_DIR / "torch_npu_stand_in.cpp"),
        *(build.compile_kernel(source, build.LIGHT) for source in sources),
        *build.compile_model(build.OPTIMIZED),
    ]
    flags = ["-shared", "-Wl,-Bsymbolic,-z,defs", f"-L{TORCH_DIR / 'lib'}", "-lc10", "-ltorch_cpu"]
    path = build.link("libbinding.so", objects, flags)
    torch.ops.load_library(path)
    return ctypes.CDLL(str(path))


@pytest.fixture
def operator(library, kernel):
    return getattr(getattr(torch.ops, NAMESPACE), kernel).default


def drain(library, kernel, arguments) -> tuple[int, int]:
    """Run the queued launches. Returns their number and the cores of the last."""
    cores = ctypes.c_uint32()
    request = host_kernel(kernel).prepare(*plain_write(kernel, arguments))
    return library.drain_task_queue(ctypes.byref(request), ctypes.byref(cores)), cores.value


def test_the_real_torch_npu_library_exports_what_the_binding_needs(binding_object):
    needed = {name for name in symbols(binding_object, "--undefined-only") if "_npu" in name}
    exported = symbols(torch_npu_root() / "torch_npu/lib/libtorch_npu.so", "-D", "--defined-only")
    assert needed
    assert needed <= exported


@pytest.mark.parametrize("kernel", build.declared_kernels())
def test_every_declaration_becomes_an_operator(kernel, operator):
    assert str(operator._schema) == f"{NAMESPACE}::{kernel}{host_kernel(kernel).schema}"
    assert operator._schema.is_mutable


@each_kernel
@pytest.mark.parametrize(
    ("tokens", "dtype", "slot_dtype", "cores"),
    # The declarations' counts, of which the card's 40 cores cut the indexer's 47.
    [
        (3000, torch.bfloat16, torch.int64, {INDEXER: 40, MAIN: 24}),
        (7, torch.float16, torch.int32, {INDEXER: 1, MAIN: 2}),
    ],
)
def test_one_launch_waits_in_the_task_queue(
    library, kernel, operator, tokens, dtype, slot_dtype, cores
):
    arguments = make_arguments(kernel, mixed_slots(tokens, 3500, slot_dtype), 3500, dtype)
    expected = portable_result(kernel, arguments)
    # As on a card, the inputs are not there yet when the operator is called.
    pending = [torch.zeros_like(tensor) for tensor in arguments]

    operator.redispatch(NPU_KEY, *plain_write(kernel, pending))
    for tensor, content in zip(pending, arguments, strict=True):
        tensor.copy_(content)

    assert drain(library, kernel, pending) == (1, cores[kernel])
    assert differing_bytes(pending, expected) == 0


@each_kernel
def test_no_tokens_no_launch(library, kernel, operator):
    arguments = make_arguments(kernel, torch.arange(0), 8)
    operator.redispatch(NPU_KEY, *plain_write(kernel, arguments))
    assert drain(library, kernel, arguments) == (0, 0)


@each_kernel
def test_meta_keeps_the_token_count_symbolic(kernel, operator):
    mode = FakeTensorMode(shape_env=ShapeEnv())
    arguments = [mode.from_tensor(tensor) for tensor in make_arguments(kernel, torch.arange(5), 8)]
    with mode:
        assert operator(*plain_write(kernel, arguments)) is None
    assert not arguments[0].shape[0].node.expr.is_number


FAULTS = {
    "dtype": (lambda tensor: tensor.double(), "must have a dtype"),
    "length": (lambda tensor: tensor[1:], "must have shape"),
    "width": (lambda tensor: tensor[..., 1:].contiguous(), "must have shape"),
    "dimensions": (lambda tensor: tensor.unsqueeze(0), "must have . dimensions"),
    "strides": (lambda tensor: torch.stack([tensor, tensor], -1)[..., 0], "must be contiguous"),
    "device": (lambda tensor: tensor.to("meta"), "must be on"),
}


@pytest.mark.parametrize(
    ("kernel", "index", "fault"),
    [
        (kernel, index, fault)
        for kernel in KERNELS
        for index in range(4)
        for fault in FAULTS
        if (kernel, index, fault) != (MAIN, 3, "length")  # a shorter cache is a valid one
    ],
)
def test_a_bad_argument_is_refused(kernel, operator, index, fault):
    spoil, message = FAULTS[fault]
    arguments = make_arguments(kernel, torch.arange(5), 8)
    arguments[index] = spoil(arguments[index])

    with pytest.raises(RuntimeError, match=message):
        operator.redispatch(NPU_KEY, *plain_write(kernel, arguments))
    if fault != "device":
        meta = [
            torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta")
            for t in arguments
        ]
        with pytest.raises(RuntimeError, match=message):
            operator(*plain_write(kernel, meta))
        with pytest.raises(RuntimeError, match=message):
            host_kernel(kernel)(*plain_write(kernel, arguments))


@pytest.mark.parametrize("kernel", [MAIN])
def test_rope_must_have_the_latents_dtype(kernel, operator):
    latent, rope, slots, cache = make_arguments(kernel, torch.arange(5), 8, torch.bfloat16)
    with pytest.raises(RuntimeError, match="rope must have a dtype"):
        operator.redispatch(NPU_KEY, *plain_write(kernel, [latent, rope.half(), slots, cache]))


@pytest.mark.parametrize(("kernel", "index"), [(INDEXER, 2), (INDEXER, 3), (MAIN, 3)])
def test_a_cache_that_starts_inside_a_block_is_refused(kernel, operator, index):
    arguments = make_arguments(kernel, torch.arange(5), 8)
    cache = arguments[index]
    arguments[index] = cache.new_empty(cache.numel() + 8)[8:].view_as(cache)

    with pytest.raises(RuntimeError, match="32-byte boundary"):
        operator.redispatch(NPU_KEY, *plain_write(kernel, arguments))
    with pytest.raises(RuntimeError, match="32-byte boundary"):
        host_kernel(kernel)(*plain_write(kernel, arguments))
