import psutil
import torch

from vllm_ascend_sfa.device.cpu import CpuDevice
from vllm_ascend_sfa.device.cpu import memory as cpu_memory

DEVICE = CpuDevice()


def test_peak_counts_what_is_alive_together():
    existing = torch.zeros(1000)

    def run():
        existing.add_(1).view(10, 100)
        for _ in range(5):
            first = existing * 2
            second = first[:500].double()
            del first, second

    assert DEVICE.peak_memory(run) == 4000 + 4000


@torch.inference_mode()
def test_peak_sees_the_temporaries_of_composite_operators():
    x = torch.zeros(100, 30)
    # The differences are as large as x, though the result has one column.
    assert DEVICE.peak_memory(lambda: torch.pairwise_distance(x, x)) >= x.nbytes


def test_ranks_share_a_quarter_of_the_containers_memory(tmp_path, monkeypatch):
    limit = tmp_path / "memory.max"
    monkeypatch.setattr(cpu_memory, "_CONTAINER_LIMITS", (limit, tmp_path / "absent"))
    limit.write_text("max\n")
    assert DEVICE.total_memory(0) == min(psutil.virtual_memory().total // 4, 8 << 30)

    limit.write_text("4000000\n")
    model = torch.nn.Linear(10, 100, bias=False)
    model.register_buffer("view_of_the_weight", model.weight.detach()[:5])
    model.register_buffer("table", torch.zeros(25))
    assert DEVICE.spare_memory(0.5, 4, model) == 125_000 - 4000 - 100
