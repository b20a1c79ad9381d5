import pytest
import torch
import torch.nn.functional as F

from tests.ut.steps import randn
from vllm_ascend_sfa.device.cpu import CpuGraph


def captured(function, *arguments, pool=None):
    graph = CpuGraph({} if pool is None else pool)
    with graph.capture():
        result = function(*arguments)
    return graph, result


def chain(x, steps=20):
    for _ in range(steps):
        x = x.sin() + x
    return x


def used_again_after_a_long_chain(x):
    early = (x * 3)[1:]
    return chain(x)[1:] + early


def filled_piece_by_piece(x):
    out = x.new_empty(x.shape)
    out[:2] = chain(x[:2], 2)
    out[2:] = chain(x, 2)[2:]
    return out


def indexed_with_and_without_a_skipped_axis(x):
    out, two = x.clone(), x[:2].argmax(1) % 2 + torch.arange(0, 4, 2)
    out[two] = x[:2]
    out[:, two] = x[:, :2]
    return out


PROGRAMS = {
    "chain": chain,
    "long-lived view": used_again_after_a_long_chain,
    "pieces": filled_piece_by_piece,
    "several results": lambda x: x.topk(3).indices + x.sort().values[:, :3],
    "accumulator": lambda x: torch.zeros(4, 8).add_(x),
    "accumulator from a list": lambda x: torch.tensor([1.0] * 8).add_(x[0]),
    "casts and bit views": lambda x: x.T.bfloat16().contiguous().view(torch.int8).clone(),
    "composites": lambda x: F.layer_norm(F.linear(x, x), (4,)).softmax(-1),
    "gather": lambda x: x[x[:, :4].argmax(1)],
    "scatter": indexed_with_and_without_a_skipped_axis,
    "scalars": lambda x: torch.where(x > 0, 2 / x, -1.0) + x.sum(),
    "numbers that a narrow type would round": lambda x: (x.bfloat16() * 1.003 + 0.3).float() * 0.1,
    "numbers beside integers": lambda x: (x * 9).int() // -2 % 3 + ((x * 9).int() * 0.5 < 1.5),
    "a number past int32": lambda x: (x * 9).long() + (1 << 40),
    "constants that are overwritten": lambda x: torch.arange(8.0).mul_(x[0]) + x.new_zeros(8),
    "results into slices": lambda x: torch.mul(x[:, :4], x[:, 4:], out=x.new_empty(4, 8)[:, 4:]),
    "empty temporaries": lambda x: torch.cat([x[:0] * 2, x * 2]),
}


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_replay_equals_an_eager_run_on_new_data(program, inference):
    with torch.inference_mode(inference):
        x = randn(4, 8)
        graph, out = captured(program, x)
        for seed in (1, 2):
            x.copy_(randn(4, 8, seed=seed))
            graph.replay([])
            assert torch.equal(out, program(x))


def test_replay_repeats_writes_in_place_and_no_python():
    counter, calls = torch.zeros(1), []
    graph, _ = captured(lambda: calls.append(counter.add_(1)))
    counter.zero_()
    graph.replay([])
    graph.replay([])
    assert (counter.item(), len(calls)) == (2, 1)


def test_addresses_and_host_scalars_are_frozen():
    state = {"x": torch.tensor([1.0, 2.0, 3.0]), "factor": 2, "length": 2}
    graph, out = captured(lambda: state["x"][: state["length"]] * state["factor"])
    state["x"].add_(10)
    state.update(x=torch.zeros(3), factor=5, length=3)
    graph.replay([])
    assert out.tolist() == [22, 24]


def test_a_tensor_that_is_pointed_at_fresh_memory_stays_stale():
    x = torch.ones(2)
    graph, out = captured(torch.neg, x)
    x.data = torch.zeros(2)
    graph.replay([])
    assert out.tolist() == [-1, -1]


def test_graphs_share_their_temporaries_but_not_their_outputs():
    pool, inputs = {}, [randn(256, seed=seed) for seed in range(3)]
    graphs, outputs = zip(*(captured(chain, x, pool=pool) for x in inputs), strict=True)
    # 120 results were made, and three are alive at a time.
    assert sum(buffer.nbytes() for buffers in pool.values() for buffer in buffers) <= 3 * 256 * 4
    for x, graph in zip(inputs, graphs, strict=True):
        x.mul_(2)
        graph.replay([])
    assert all(torch.equal(out, chain(x)) for x, out in zip(inputs, outputs, strict=True))


def test_an_output_held_only_through_a_view_keeps_its_address():
    x = randn(16)
    graph, (early, late) = captured(lambda: ((x + 1)[4:], chain(x)))
    x.mul_(2)
    graph.replay([])
    assert torch.equal(early, x[4:] + 1) and torch.equal(late, chain(x))


def test_tasks_take_new_host_arguments_between_recorded_kernels():
    def sum_of_first(x, out, count):
        out.copy_(x[:count].sum())

    x, graph = torch.arange(5.0), CpuGraph({})
    with graph.capture():
        sums = torch.empty(2)
        graph.add_task(sum_of_first, (x * 10, sums[0]), {"count": 1})
        graph.add_task(sum_of_first, (x * 100, sums[1]), {"count": 1})
        out = sums + 1
        del sums
    x.add_(1)
    graph.replay([{"count": 2}, {"count": 4}])
    assert out.tolist() == [31, 1001]
    with pytest.raises(ValueError, match="2 tasks got 1 updates"):
        graph.replay([{"count": 2}])


def test_a_task_that_repeats_is_recorded_and_still_follows_its_tensors_and_arguments():
    def sum_of_first(x, out, counts):
        calls.append(counts[0])
        out.copy_((x + 1)[: counts[0]].sum())

    x, out, graph, calls, counts = torch.arange(5.0), torch.zeros(()), CpuGraph({}), [], [1]
    with graph.capture():
        # As large as the task's own temporary, and alive across it.
        doubled = x * 2
        graph.add_task(sum_of_first, (x, out), {"counts": counts})
        total = doubled.sum() + out
        del doubled
    for count in (2, 2, 2, 2, 4, 4, 4, 2):
        counts[0] = count
        x.add_(1)
        graph.replay([{"counts": counts}])
        assert total == 2 * x.sum() + x[:count].sum() + count
    assert calls == [1, 2, 2, 4, 4, 2]


def test_a_collective_is_replayed(one_rank):
    def gather(x):
        gathered = x.new_empty(x.shape)
        torch.distributed.all_to_all_single(gathered, x * 2)
        return gathered + 1

    x = torch.zeros(3)
    graph, out = captured(gather, x)
    x.fill_(5)
    graph.replay([])
    assert out.tolist() == [11] * 3
