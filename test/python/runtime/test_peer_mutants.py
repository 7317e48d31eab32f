"""The test double catches a protocol between peers that is broken on purpose."""

import tempfile

import pytest
import torch

from mutants import Mutants
from peers import Layers, turns

pytestmark = [pytest.mark.no_gpu, pytest.mark.cpu_only]

SEEDS = range(12)
WRONG = "differs"
# For each mutant: LLVM IR, what replaces its last group, and what the double or the check reports.
MUTANTS = {
    "one_set_of_slots": (rb"(and i64 %\d+, )(1)(?=\n  %\d+ = mul i64 %\d+, 2\n)", b"0", "deadlock"),
    "no_check_of_the_number": (rb"(icmp sgt i32 %\d+, )(-1)(?=\n.* urem i32)", b"9", WRONG),
    "only_one_word_of_a_line_checked": (
        rb"(extractelement <4 x i32> %\d+, i64 )(3)(?=\n.* icmp eq)",
        b"1",
        WRONG,
    ),
    "no_wait_for_other_blocks": (
        rb"(load volatile i32.*\n.* icmp slt i32 %\d+, )(%\d+)",
        b"0",
        WRONG,
    ),
    "chunks_not_counted": (rb"(atomicrmw add ptr %\d+, i32 )(1)", b"0", "deadlock"),
}


@pytest.fixture(scope="module")
def mutants(tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("peers")
    return Mutants(folder, Layers().bfloat16(), torch.ones(8, 64).bfloat16(), Layers.PLAN)


def find_first_failure(mutants):
    for seed in SEEDS:
        with tempfile.TemporaryDirectory() as folder:
            if failure := mutants.run(**turns(folder, 2, seed)):
                return failure
    return ""


@pytest.mark.long
def test_the_real_protocol_passes_in_the_same_orders(mutants):
    mutants.path.write_bytes(mutants.binary)
    assert find_first_failure(mutants) == ""


@pytest.mark.parametrize(
    "name",
    [n if n == "one_set_of_slots" else pytest.param(n, marks=pytest.mark.long) for n in MUTANTS],
)
def test_a_broken_protocol_is_caught(mutants, name):
    pattern, replacement, report = MUTANTS[name]
    mutants.replace(pattern, lambda match: match[1] + replacement)
    assert report in find_first_failure(mutants)
