"""Collectives over peer memory give one device's results, on the test double for CUDA."""

import contextlib
import copy
import ctypes
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import cuda_double
import dtensor_mlir as dtm
from dtensor_mlir._runtime import devices
from hugging_face import VOCABULARY, small
from peers import Layers, count_nccl_calls, count_words_sent, only_over_peers, taking_turns
from ranks import Pool, mesh_of, on
from spreading import assert_matches, spread

pytestmark = pytest.mark.no_gpu

COLLECTIVES = {
    "all_reduce": (Partial(), Replicate()),
    "reduce_scatter": (Partial(), Shard(0)),
    "all_gather": (Shard(0), Replicate()),
    "all_to_all": (Shard(0), Shard(1)),
}
FLOATS = torch.bfloat16, torch.float16, torch.float32, torch.float64
INTEGERS = torch.int8, torch.int16, torch.int32, torch.int64


def check_in_turns(function, check, seeds=range(3)):
    """The first call sets the peers up, and a later one is recorded for the others to replay."""
    check(function())
    with only_over_peers():
        result = function()
    check(result)
    for seed in seeds:
        with taking_turns(seed):
            result = function()
        check(result)


def check_redistributes(mesh, cases):
    """One program has all `cases`, each a tensor with its placements before and after."""
    inputs = [spread(whole, mesh, *start) for whole, start, _ in cases]
    ends = [list(end) for _, _, end in cases]
    compiled = dtm.compile(lambda xs: list(map(dtm.redistribute, xs, ends)))

    def check(results):
        for result, (whole, start, end) in zip(results, cases, strict=True):
            where = f"{whole.dtype} {tuple(whole.shape)} from {start} to {end}"
            assert_matches(result, whole, rtol=0, atol=0, msg=where)

    check_in_turns(lambda: compiled(inputs), check)


def whole_of(shape, dtype=torch.float32):
    return torch.randint(-20, 20, shape).to(dtype)


def check_each_collective(ranks, shapes, dtypes):
    cases = [
        (whole_of(shape, dtype), [start], [end])
        for start, end in COLLECTIVES.values()
        for shape in shapes
        for dtype in dtypes
    ]
    check_redistributes(mesh_of(tp=ranks), cases)


@on("two_doubles")
def test_each_collective():
    check_each_collective(2, [(6, 10)], [torch.bfloat16])


@pytest.mark.long
@pytest.mark.parametrize("dtype", FLOATS + INTEGERS, ids=str)
@on("two_doubles")
def test_each_element_type_at_odd_and_zero_sizes(dtype):
    check_each_collective(2, [(2, 2), (6, 2), (2, 1026), (0, 4)], [dtype])


@pytest.mark.long
@on("two_doubles")
def test_booleans():
    whole = torch.rand(6, 10) < 0.5
    ends = Replicate(), Shard(1)
    check_redistributes(mesh_of(tp=2), [(whole, [Shard(0)], [end]) for end in ends])


@pytest.mark.long
@pytest.mark.parametrize("ranks", [3, 4])
def test_uneven_and_empty_shards(pool_of, ranks):
    shapes = (7, 5), (1, 1), (2, 333)
    pool_of(ranks, True).run(check_each_collective, ranks, shapes, [torch.bfloat16])


@pytest.mark.long
@pytest.mark.parametrize("reduction", ["avg", "max", "min", "product"])
@on("two_doubles")
def test_each_reduction(reduction):
    dtypes = FLOATS if reduction == "avg" else FLOATS + INTEGERS
    cases = [
        ((whole_of((6, 3)) * 2).to(dtype), [Partial(reduction)], [end])
        for dtype in dtypes
        for end in (Replicate(), Shard(0))
    ]
    if reduction == "product":
        cases = [case for case in cases if case[0].is_floating_point()]
    check_redistributes(mesh_of(tp=2), cases)


def check_two_axes():
    placements = Partial(), Shard(0), Shard(1), Replicate()
    starts = [(a, b) for a in placements for b in placements if a != b or a == Partial()]
    cases = [(whole_of((4, 8)), start, [Replicate()] * 2) for start in starts]
    check_redistributes(mesh_of(dp=2, tp=2), cases)


@pytest.mark.long
def test_two_axes(pool_of):
    pool_of(4, True).run(check_two_axes)


@pytest.mark.long
@on("two_doubles")
def test_any_bits_arrive_unchanged():
    # Quiet and signalling NaNs, -0, and all numbers that a round may have in this process.
    special = torch.tensor([0x7FC00001, 0x7F800001, -1, -(2**31)])
    bits = torch.cat([special, torch.arange(-(2**13), 2**13)]).int()
    wholes = [bits.view(dtype).view(2, -1) for dtype in FLOATS]
    compiled = dtm.compile(lambda x: dtm.redistribute(x, [Replicate()]))
    for whole in wholes:
        x = spread(whole, mesh_of(tp=2), Shard(0))

        def check(result):
            assert torch.equal(result.to_local().view(torch.int32).flatten(), bits)

        check_in_turns(lambda x=x: compiled(x), check, seeds=[0])


def check_sums_in_rank_order():
    mesh, terms = mesh_of(tp=4), torch.randn(4, 301) * 10.0 ** torch.randint(-3, 4, (4, 301))
    terms[:, :3] = torch.tensor([[0, torch.inf, -0.0], [torch.nan, -torch.inf, -0.0]]).repeat(2, 1)
    compiled = dtm.compile(lambda x: dtm.redistribute(x, [Replicate()]))
    for dtype in (torch.float32, torch.bfloat16):
        a, b, c, d = terms.to(dtype).float()
        expected = (a + b + c + d).to(dtype)
        x = DTensor.from_local(terms[dist.get_rank()].to(dtype), mesh, [Partial()])

        def check(result, expected=expected):
            local = result.to_local()
            torch.testing.assert_close(local, expected, rtol=0, atol=0, equal_nan=True)
            assert local[2].signbit()

        check_in_turns(lambda x=x: compiled(x), check)


@pytest.mark.long
def test_every_rank_sums_in_rank_order_in_f32(pool_of):
    pool_of(4, True).run(check_sums_in_rank_order)


@pytest.mark.long
@on("two_doubles")
def test_a_maximum_keeps_a_nan_of_either_rank():
    terms = torch.tensor([[torch.nan, 1, 2], [3, torch.nan, 4]])
    x = DTensor.from_local(terms[dist.get_rank()], mesh_of(tp=2), [Partial("max")])
    compiled = dtm.compile(lambda x: dtm.redistribute(x, [Replicate()]))

    def check(result):
        torch.testing.assert_close(result.to_local(), terms.amax(0), equal_nan=True)

    check_in_turns(lambda: compiled(x), check)


@pytest.mark.long
@on("two_doubles")
def test_a_symbolic_size_goes_back_and_forth_between_peers_and_nccl():
    compiled, paths = dtm.compile(lambda x: dtm.redistribute(x, [Replicate()]) + 1), []
    for rows in (2, 3, 5000, 7, 3000, 5):
        whole, words = whole_of((rows, 64)), count_words_sent()
        assert_matches(compiled(spread(whole, mesh_of(tp=2), Partial())), whole + 1)
        paths.append("peers" if count_words_sent() > words else "nccl")
    assert paths == ["peers", "peers", "nccl", "peers", "nccl", "peers"]
    assert dtm.explain(compiled).compilations == 2


@pytest.mark.long
@on("two_doubles")
def test_ranks_may_run_different_code_between_rounds():
    mesh, x = mesh_of(tp=2), whole_of((5, 3))

    def body(shard, rank=None):
        rank = mesh.get_local_rank() if rank is None else rank
        return shard.cumsum(0).sum(0) if rank else shard.amax(0) * 2

    def step(x):
        total = dtm.local_map(body, [Partial()], ([Shard(0)],))
        return total(x + total(x).full_tensor()).full_tensor()

    def total(x):
        return sum(body(shard, rank) for rank, shard in enumerate(x.chunk(2)))

    compiled = dtm.compile(step, mesh=mesh)
    check_in_turns(lambda: compiled(x), lambda y: assert_matches(y, total(x + total(x))))


def planned_layers():
    reference = Layers().bfloat16()
    return dtm.parallelize_module(copy.deepcopy(reference), mesh_of(tp=2), Layers.PLAN), reference


@on("two_doubles")
@torch.no_grad()
def test_replayed_layers_give_the_same_bits_in_every_order_and_on_every_rank():
    (model, reference), x = planned_layers(), torch.randn(2, 64).bfloat16()
    expected, seen = reference(x), set()

    def check(result):
        # Each layer rounds to 8 bits a few times.
        assert_matches(result, expected, rtol=0, atol=2**-6 * expected.abs().max().item())
        dist.all_gather_object(everyone := [None, None], str(result.tolist()))
        seen.update(everyone)

    replays = cuda_double.count_calls("cudaGraphLaunch")
    check_in_turns(lambda: model(x), check, seeds=range(6))
    assert cuda_double.count_calls("cudaGraphLaunch") > replays
    assert len(seen) == 1


@contextlib.contextmanager
def captured(function):
    """Gives the result of a call that is captured in a CUDA graph, and a function to launch it."""
    stream, graph, executable = (ctypes.c_void_p() for _ in range(3))
    spans, kept, empty = [], [], cuda_double.DoubleGpu.empty

    def keep(*arguments):
        kept.append(empty(*arguments))
        return kept[-1]

    def enqueue(device, instance, buffers, stream, workspace, size):
        spans.extend([(workspace, size), *((a, b - a) for a, b in cuda_double.registered)])
        devices.Gpu._enqueue(device, instance, buffers, stream, workspace, size)

    def launch(times):
        with cuda_double.device_memory(spans):
            for _ in range(times):
                cuda_double.call("cudaGraphLaunch", executable, stream)
            cuda_double.call("cudaStreamSynchronize", stream)

    cuda_double.call("cudaStreamCreateWithPriority", ctypes.byref(stream), 1, 0)
    relaxed = 2  # The other modes forbid registering memory.
    cuda_double.call("cudaStreamBeginCapture", stream, relaxed)
    capturing = {"_stream": lambda _: stream.value, "_is_capturing": lambda _: True}
    with mock.patch.multiple(cuda_double.DoubleGpu, **capturing, _enqueue=enqueue, empty=keep):
        result = function()
    cuda_double.call("cudaStreamEndCapture", stream, ctypes.byref(graph))
    flags = ctypes.c_uint64(0)
    cuda_double.call("cudaGraphInstantiateWithFlags", ctypes.byref(executable), graph, flags)
    yield result, launch
    cuda_double.call("cudaGraphExecDestroy", executable)
    cuda_double.call("cudaGraphDestroy", graph)


@torch.no_grad()
def replay_in_a_callers_graph():
    model, x = planned_layers()[0], torch.randn(2, 64).bfloat16()
    model(x)
    with only_over_peers(), captured(lambda: model(x)) as (result, launch):
        # A launch has an odd number of rounds, so the next one starts on the other slots.
        for seed in range(4):
            x.copy_(torch.randn(2, 64))
            with taking_turns(seed):
                launch(times=seed + 1)
            assert torch.equal(result, model(x))


@pytest.mark.long
def test_a_callers_graph_may_be_launched_between_other_calls():
    # A world that has been captured is slow to end, so other tests should not inherit it.
    with Pool(2, on_double=True) as pool:
        pool.run(replay_in_a_callers_graph)


class Peers(ctypes.Structure):
    """`DTensorPeers` of include/dtensor/Runtime/PeerABI.h."""

    _fields_ = (
        ("earlier_fields", ctypes.c_uint64 * 11),
        ("ticket", ctypes.c_uint32),
        ("round", ctypes.c_uint32),
        ("finished", ctypes.c_uint64),
    )

    @classmethod
    def find(cls):
        """This process must have only one group."""
        find = cuda_double._find("cudaDoubleFindAllocation", ctypes.c_void_p)
        address = find(ctypes.c_size_t(ctypes.sizeof(cls)), ctypes.c_size_t(0))
        assert address, "DTensorPeers has another size"
        return cls.from_address(address)


def count_rounds_of_several_results():
    wholes = [whole_of((3, 5), dtype) for dtype in (torch.bfloat16, torch.int64, torch.float32)]
    starts = Partial(), Partial("max"), Shard(0)
    inputs = [spread(x, mesh_of(tp=2), p) for x, p in zip(wholes, starts, strict=True)]
    compiled = dtm.compile(lambda xs: [dtm.redistribute(x, [Replicate()]) for x in xs])
    compiled(inputs)
    before = Peers.find().round
    with only_over_peers():
        results = compiled(inputs)
    for result, whole in zip(results, wholes, strict=True):
        assert_matches(result, whole, rtol=0, atol=0)
    return Peers.find().round - before


@pytest.mark.long
def test_several_results_share_a_round():
    with Pool(2, on_double=True) as pool:
        assert pool.run(count_rounds_of_several_results) == [1, 1]


def run_through_the_wrap():
    """Sets the round's number in place of running billions of rounds."""
    mesh, compiled = mesh_of(tp=2), dtm.compile(lambda x: dtm.redistribute(x, [Replicate()]))

    def is_right(count, seed=0):
        x = spread(whole := whole_of((count,)), mesh, Partial())
        with taking_turns(seed):
            result = compiled(x).to_local()
        dist.all_gather_object(verdicts := [None, None], torch.equal(result, whole))
        return all(verdicts)

    long, short = 8, 2  # Four lines, and one.
    assert is_right(long)
    assert is_right(short)
    peers = Peers.find()

    def skip_to(number):
        peers.round, peers.finished = number, 0

    def repeat_a_number(seed, first_between):
        skip_to(number := 2**30 + 100 * seed)
        assert is_right(long)
        skip_to(first_between)
        assert all(is_right(short, seed) for _ in range(12))
        assert peers.round == (first_between + 12) % 2**32
        skip_to(number)
        return is_right(long, seed)

    # Rounds 2 to 7 rewrite the lines that only the long tensor uses.
    assert all(repeat_a_number(seed, 2**32 - 4) for seed in range(2))
    # Without those rounds, a rank takes the old words for new.
    assert not all(repeat_a_number(seed, 1000) for seed in range(2, 6))


@pytest.mark.long
def test_rewriting_old_words_lets_the_rounds_number_wrap():
    with Pool(2, on_double=True) as pool:
        pool.run(run_through_the_wrap)


def decode(ranks, dtype):
    """Returns the NCCL calls of each step."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 8, "vocab_size": VOCABULARY + 13}
    reference = small("llama", initializer_range=0.5, **sizes, **heads).to(dtype)
    reference.generation_config.eos_token_id = None
    model = copy.deepcopy(reference)
    dtm.parallelize_module(model, mesh_of(tp=ranks), dtm.transformers_plan(model))
    ids, counts = torch.randint(VOCABULARY, (1, 4)), []

    def note_calls(ids, scores):
        counts.append(count_nccl_calls())
        return scores

    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 6}
    tokens = model.generate(ids, **options, logits_processor=[note_calls])
    assert tokens.tolist() == reference.generate(ids, **options).tolist()
    return [after - before for before, after in itertools.pairwise(counts)]


@pytest.mark.long
def test_llama_decodes_on_eight_ranks_without_nccl():
    with Pool(8, on_double=True) as pool:
        # Only the second has skinny matmuls, which send for themselves.
        for dtype in (torch.float32, torch.bfloat16):
            assert pool.run(decode, 8, dtype) == [[0] * 5] * 8
