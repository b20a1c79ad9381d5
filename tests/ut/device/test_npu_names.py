"""Every torch_npu name and keyword of device/, and of its stand-in, against the real wheel."""

import ast
import inspect
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.ut.device.npu_stand_in import Machine, build_api
from tests.ut.device.npu_wheel_source import dotted_name, find, signature, wheel_text
from vllm_ascend_sfa import device

# These live in the binary. The wheel's own Python uses them in the same way.
COMPILED = {"torch_npu._C._weak_ref_tensor": ("npu/graphs.py", "_C import _weak_ref_tensor")}


def faults(source):
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("torch_npu"):
            yield f"{node.module} is imported from, which hides its names from this test"
        name = dotted_name(node.func if isinstance(node, ast.Call) else node) or ""
        name = name.replace("torch.npu", "torch_npu.npu")
        if not name.startswith("torch_npu.") or name in (*COMPILED, "torch_npu._C"):
            continue
        if (definition := find(name)) is None:
            yield f"{name} does not exist"
        elif isinstance(node, ast.Call):
            try:
                signature(definition).bind(*node.args, **{each.arg: 0 for each in node.keywords})
            except TypeError as error:
                yield f"{name}: {error}"


def test_the_device_package_uses_what_the_wheel_has():
    sources = [file.read_text() for file in Path(device.__file__).parent.glob("*.py")]
    assert any("torch_npu.npu.graph(" in source for source in sources)
    assert [fault for source in sources for fault in faults(source)] == []
    for file, use in COMPILED.values():
        assert use in wheel_text(file)


@pytest.mark.parametrize(
    "mistake",
    [
        "torch_npu.npu.CUDAGraph()",
        "torch.npu.set_device()",
        "torch_npu.npu.graph(graph, mempool=pool)",
        "torch_npu.npu.ExternalEvent(blocking=True)",
        "torch_npu._C._invented",
        "from torch_npu.npu import graph",
    ],
)
def test_a_mistake_is_found(mistake):
    assert list(faults(mistake))


def stand_in_names(owner, prefix):
    for name, value in vars(owner).items():
        if isinstance(value, SimpleNamespace):
            yield from stand_in_names(value, f"{prefix}.{name}")
        elif not name.startswith("_"):
            yield f"{prefix}.{name}", value, inspect.isclass(owner)
            if inspect.isclass(value):
                yield from stand_in_names(value, f"{prefix}.{name}")


def test_the_stand_in_accepts_no_call_that_the_wheel_refuses():
    """This covers the methods of streams, events and graphs, which only run on the stand-in."""
    names = list(stand_in_names(build_api(Machine()), "torch_npu.npu"))
    assert "torch_npu.npu.ExternalEvent.reset" in [name for name, _, _ in names]
    for name, stand_in, is_method in names:
        assert find(name), name
        real = signature(find(name), is_method)
        ours = list(inspect.signature(stand_in).parameters)[is_method:]
        assert ours == list(real.parameters)[: len(ours)], name
        real.bind(*ours)


def test_the_names_given_to_torch_and_vllm_are_the_wheels(npu):
    device = npu.module.NpuDevice
    assert f'"{device.dist_backend}",' in wheel_text("_init/registry/distributed.py")
    assert f'getenv("{device.visible_devices_variable}")' in wheel_text("npu/__init__.py")
    assert 'rename_privateuse1_backend("npu")' in wheel_text("_init/registry/backend.py")
    assert device.dispatch_key == "PrivateUse1"
    assert "get_device_properties(device).total_memory" in wheel_text("_inductor/codegen/triton.py")
