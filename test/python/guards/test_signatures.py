"""The quick checks of a call's arguments tell apart all that the slow ones do."""

import collections
import dataclasses
from types import SimpleNamespace

import pytest
import torch
from torch.distributed.tensor import Replicate, Shard

import dtensor_mlir as dtm
from dtensor_mlir._core import layouts
from dtensor_mlir._core.local_shards import ShardInfo, remember_shard
from dtensor_mlir._guards.operands import Operands
from dtensor_mlir._guards.signatures import Keys, TensorWatch
from ranks import mesh_of, on
from spreading import spread

pytestmark = pytest.mark.no_gpu


@dataclasses.dataclass
class Pair:
    first: object
    second: object = None


def structure_of(*args, **kwargs):
    return Operands(args, kwargs).structure


def test_arguments_have_one_structure_only_if_just_tensors_and_integers_differ():
    def examples(number):
        x, y, empty, pair = torch.ones(number), torch.ones(2), [], Pair(None)
        return [
            *(x, number, None, True, False, 1.0, "a", torch.float32, torch.Size([1])),
            *((x, y), (x, x), [x, y], ((x,), y), ((x, y),), (x, number), (number, x), (), [], {}),
            *({"a": x}, {"b": x}, {"a": x, "b": y}, {"b": x, "a": y}, {"a": {"b": x}}),
            *(collections.OrderedDict(a=x), SimpleNamespace(a=x), SimpleNamespace(b=x)),
            *([empty, empty], [[], []], [x, empty, x], [x, empty, empty], [pair, pair]),
            *([Pair(None), Pair(None)], Pair(x), Pair(x, y), torch.sin, torch.cos),
        ]

    first, second = (list(map(structure_of, examples(number))) for number in (3, 4))
    assert first == second
    assert len(set(first)) == len(first)
    assert structure_of(a=1) != structure_of(b=1) != structure_of(1)


def test_a_class_that_is_registered_after_a_call_is_taken_apart():
    class Late:
        def __init__(self):
            self.total = torch.ones(2)

    assert not Operands([Late()], {}).tensors
    dtm.register_stateful(Late)
    assert len(Operands([Late()], {}).tensors) == 1


def test_arguments_that_contain_themselves_or_nest_without_end():
    loop, deep = [torch.ones(1)], ()
    loop.append(loop)
    assert len(Operands([loop], {}).tensors) == 1
    for _ in range(100_000):
        deep = (deep,)
    with pytest.raises(RecursionError):
        Operands([deep], {})


@on("two_ranks")
def test_a_watch_rejects_any_other_kind_and_an_exact_one_any_other_size():
    mesh = mesh_of(tp=2)

    def known_shard(rows, dim):
        layout = layouts.of_dtensor(whole := spread(torch.ones(rows, 4), mesh, Shard(dim)))
        remember_shard(local := whole.to_local().clone(), ShardInfo(mesh, layout, whole.shape))
        return local

    kinds = [
        lambda rows: torch.ones(rows, 4),
        lambda rows: torch.ones(rows, 4, 1),
        lambda rows: torch.ones(rows, 4).double(),
        lambda rows: torch.ones(rows, 4, requires_grad=True),
        lambda rows: torch.ones(rows, 4, device="meta"),
        lambda rows: torch.ones(4, rows).T,
        lambda rows: torch.ones(1, 4).expand(rows, 4),
        lambda rows: known_shard(rows, 0),
        lambda rows: known_shard(rows, 1),
        lambda rows: spread(torch.ones(rows, 4), mesh, Replicate()),
        lambda rows: spread(torch.ones(rows, 4), mesh, Shard(0)),
        lambda rows: spread(torch.ones(rows, 4), mesh, Shard(0)).detach().requires_grad_(),
        lambda rows: spread(torch.ones(rows, 4), mesh, Shard(1)),
    ]
    others = [torch.ones(1) for _ in range(4)]

    def keys_of(table, tensor):
        kinds, sizes = table.kinds(tensors := [*others, tensor])
        return kinds, sizes or table.sizes(tensors, kinds)

    for make in kinds:
        exact, table = TensorWatch([*others, make(4)]), Keys()
        assert exact.match([*others, make(4)]) is not None
        assert exact.match([*others, make(6)]) is None
        assert exact.match(others) is None
        for other in kinds:
            # A repeat makes a watch, which the calls after it use.
            steady = [keys_of(table, make(rows)) for rows in (4, 4, 6, 4, 4, 4, 6, 4, 4, 4)]
            assert len({kinds for kinds, _ in steady}) == 1
            assert [each == steady[0] for each in steady].count(False) == 2
            assert (keys_of(table, other(4))[0] == steady[0][0]) == (other is make)
            assert (exact.match([*others, other(4)]) is not None) == (other is make)
