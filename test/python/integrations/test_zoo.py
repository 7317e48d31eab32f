"""Every architecture of transformers, on two ranks against one device. See helpers/zoo."""

import pytest
import torch

from zoo import comparison, runner
from zoo.architectures import NAMES
from zoo.results import Outcome

pytestmark = [pytest.mark.cpu_only, pytest.mark.no_gpu]


def assert_share(results, outcomes, least):
    others = [each for each in results if each.outcome not in outcomes]
    assert 1 - len(others) / len(results) >= least, "\n".join(map(str, others))


@pytest.mark.long
def test_the_zoo(tmp_path):
    """It takes over an hour. `python -m zoo --write-docs` makes the docs' table of `tmp_path`."""
    results = list(runner.run(NAMES))
    for each in results:
        each.save(tmp_path)
    ran = [each for each in results if each.outcome is not Outcome.DOES_NOT_RUN]
    # Configs that do not run must not flatter the other shares.
    assert_share(results, set(Outcome) - {Outcome.DOES_NOT_RUN}, 0.9)
    assert_share(ran, set(Outcome) - {Outcome.WRONG}, 1)
    assert_share(ran, {Outcome.WHOLE, Outcome.EAGER}, 0.95)
    assert_share([each for each in ran if each.kind == "causal"], {Outcome.WHOLE}, 0.85)


@pytest.mark.long
def test_every_architecture_matches_under_a_plan_that_the_compiler_finds():
    results = runner.run(NAMES, finds_plans=True)
    ran = [each for each in results if each.outcome is not Outcome.DOES_NOT_RUN]
    assert_share(ran, set(Outcome) - {Outcome.WRONG}, 1)
    assert_share(ran, {Outcome.WHOLE, Outcome.EAGER}, 0.95)


def examine_with_swapped_shards(name, parameter):
    """Each rank gets the other's shard of one parameter."""
    parallelize = comparison.dtm.parallelize_module

    def swapping(model, mesh, plan):
        with torch.no_grad():
            weight = model.get_parameter(parameter)
            weight.copy_(weight.roll(len(weight) // 2, 0))
        return parallelize(model, mesh, plan)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(comparison.dtm, "parallelize_module", swapping)
        return comparison.examine(name)


@pytest.mark.variation
def test_the_zoo_sees_a_wrong_shard(two_ranks):
    bias = "model.decoder.layers.0.self_attn.q_proj.bias"
    results = two_ranks.run(examine_with_swapped_shards, "causal/opt", bias)
    assert [each.outcome for each in results] == [Outcome.WRONG] * 2
