"""Independent kernels that share one launch, on the test double for CUDA."""

import pytest
import torch

import cuda_double
from per_rank import Program, reduce, sample
from row_sweeps import apply

pytestmark = pytest.mark.no_gpu


@pytest.fixture(autouse=True)
def always_on_double(on_double):
    cuda_double.select(True)


def count_launches(program, shifts=(0, 1)):
    """Checks the results on aligned and on shifted buffers, which must give the same bits."""
    sites = program.check(shifts=shifts)["sites"]
    return [site["what"] for site in sites].count("dtensorLaunchKernel")


def add_negation(program, shape, shard=None):
    x = sample(shape)
    value = apply(program, "ij->ij", "arith.negf", program.argument(x, shard))
    program.expect(value, -x, shard)


def add_sum(program, equation, shape, shard=None):
    """`shard` must be the dimension that is kept."""
    x = sample(shape)
    value = reduce(program, equation, program.argument(x, shard), "arith.addf", "1.0")
    program.expect(value, torch.einsum(equation, x) + 1, None if shard is None else 0)


def add_centering(program, shape, shard=None):
    x = sample(shape)
    value = program.argument(x, shard)
    total = reduce(program, "ij->i", value, "arith.addf", "0.0")
    result = apply(program, "ij,i->ij", "arith.subf", value, total)
    program.expect(result, x - x.sum(1, keepdim=True), shard)


def test_thread_groups_of_every_size_share_blocks_and_shared_memory(tmp_path):
    program = Program(tmp_path)
    add_negation(program, (5, 412))
    # Groups within a warp, then of two and of four warps, with a surplus in their last block.
    add_sum(program, "ij->i", (37, 24))
    add_sum(program, "ij->i", (7, 512))
    add_centering(program, (3, 1024))
    # Interleaved groups that fill a block, and that fill a part of one.
    add_sum(program, "ij->j", (70, 136))
    add_sum(program, "ij->j", (33, 3))
    assert count_launches(program) == 1


def test_a_kernels_first_block_follows_sizes_that_differ_between_ranks(tmp_path):
    program = Program(tmp_path, ranks=3)
    # The last rank has no rows of the first two, so those get no blocks there.
    add_negation(program, (4, 1200), shard=0)
    add_centering(program, (2, 520), shard=0)
    add_sum(program, "ij->j", (40, 100), shard=1)
    add_negation(program, (3, 9))
    assert count_launches(program) == 1


def test_a_long_reduction_leaves_the_launch_in_order_to_be_split(tmp_path):
    program = Program(tmp_path)
    add_negation(program, (3, 9))
    add_sum(program, "ij->j", (4400, 128))
    add_negation(program, (4, 9))
    assert count_launches(program) == 3


@pytest.mark.long
def test_a_kernel_with_more_work_than_the_largest_grid_keeps_to_its_blocks(tmp_path):
    program, x = Program(tmp_path), sample((65536 * 256 // 3 + 700, 3), "i8")
    add_negation(program, (3, 900))
    body = "%r = arith.addi %a, %a : i8\nlinalg.yield %r : i8"
    program.expect(program.generic("ij->ji", [program.argument(x)], ["i8"], body), 2 * x.T)
    add_negation(program, (4, 900))
    assert count_launches(program, shifts=(0,)) == 1
