"""Answers from blocks that have come back from the host."""

from vllm.v1.metrics.reader import get_metrics_snapshot

from tests.servers import wait_for

OFFLOAD = {"kv_offloading_size": 1 / 16, "disable_log_stats": False}


def counter(name):
    samples = [each.value for each in get_metrics_snapshot() if each.name == f"vllm:{name}"]
    return sum(samples)


def empty_the_device(llm):
    """Afterwards only the host has any rows, and those on the device are NaN."""
    # An idle engine goes on stepping until its last stores are done, and a reset does not wait.
    assert wait_for(lambda: not any(llm.collective_rpc("pending_offloads")), 20)
    assert wait_for(llm.reset_prefix_cache, 20)
    llm.collective_rpc("poison_caches")
