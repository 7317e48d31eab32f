"""Runs one architecture on one device and under a plan, and says how they compare."""

import copy
import gc
import traceback
import warnings

import torch
import transformers
from torch.distributed.tensor import DTensor

import dtensor_mlir as dtm
from ranks import mesh_of

from .architectures import build
from .plans import found_plan, plan_for
from .results import Outcome, Result

NEW_TOKENS = 3
# The error that a tensor may have, as a share of its largest element.
TOLERANCE = 1e-3
# A gradient that is zero but for rounding is measured against this share of the largest gradient.
NEGLIGIBLE = 1e-3


class _Mismatch(Exception):
    pass


def _whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _train(model, inputs):
    torch.manual_seed(0)
    output = model(**copy.deepcopy(inputs))
    loss = getattr(output, "loss", None)
    if loss is None:
        loss = output.logits.log_softmax(-1)[..., 3].mean()
    loss.sum().backward()
    found = {"the loss": loss, "the logits": getattr(output, "logits", None)}
    for name, parameter in model.named_parameters():
        gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        found[f"the gradient of {name}"] = gradient
    return {what: _whole(each).detach() for what, each in found.items() if each is not None}


def _generate(model, inputs):
    torch.manual_seed(0)
    options = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "do_sample": False}
    options |= {"num_beams": 1, "return_dict_in_generate": True, "output_logits": True}
    output = model.generate(**options | copy.deepcopy(inputs))
    if isinstance(output, torch.Tensor):
        return {"the tokens": output}
    # A tiny model often repeats one token whatever its cache holds, so the logits count too.
    logits = {f"the logits of new token {at}": each for at, each in enumerate(output.logits)}
    return logits | {"the tokens": output.sequences}


def _largest(tensor):
    return tensor.abs().nan_to_num(0, 0).max().item() if tensor.numel() else 0


def _compare(actual, expected):
    """Returns the largest relative error."""
    gradients = [_largest(each) for what, each in expected.items() if "gradient" in what]
    floor, worst = NEGLIGIBLE * max(gradients, default=0), 0.0
    for what, theirs in expected.items():
        ours = actual.get(what)
        if ours is None or (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            raise _Mismatch(f"{what}: missing, or of another shape or type")
        if torch.equal(ours, theirs):
            continue
        # Masked logits are infinite, or the lowest float.
        usual = theirs.abs() < 1e30
        if not theirs.is_floating_point() or not torch.equal(ours[~usual], theirs[~usual]):
            raise _Mismatch(f"{what}: not equal")
        scale = max(_largest(theirs[usual]), floor * ("gradient" in what), 1e-30)
        error = (ours - theirs)[usual].abs().max().item() / scale
        if not error <= TOLERANCE:
            raise _Mismatch(f"{what}: off by {error:.2g} of the largest element")
        worst = max(worst, error)
    return worst


def _ended(outcome, error, result):
    result.outcome, result.detail = outcome, f"{type(error).__name__}: {error}"
    result.traceback = traceback.format_exc()
    return result


def _on_one_device(name, result):
    """Returns a fresh model, and each phase that runs, with its inputs and what it gives."""
    model, step, prompt = build(name)
    reference = copy.deepcopy(model)
    phases = [(_train, step, expected := _train(reference, step))]
    gradients = [each for what, each in expected.items() if "gradient" in what]
    if not all(each.isfinite().all() for each in [expected["the loss"], *gradients]):
        raise ValueError("the loss or a gradient is not finite")
    if not any(each.any() for each in gradients):
        raise ValueError("all gradients are zero")
    try:
        phases.append((_generate, prompt, _generate(reference, prompt)))
    except Exception as error:
        result.no_generation = f"{type(error).__name__}: {error}"
    return model, phases


def _on_the_mesh(model, phases, result, finds_plan):
    result.plan, plan = plan_for(model)
    if finds_plan:
        result.plan, plan = "found", found_plan(model, inputs=phases[0][1])
    dtm.parallelize_module(model, mesh_of(tp=2), plan)
    sharded = [
        each
        for each in model.parameters()
        if isinstance(each, DTensor) and not each.placements[0].is_replicate()
    ]
    result.sharded = sum(map(torch.numel, sharded)) / sum(map(torch.numel, model.parameters()))
    assert sharded, "the plan shards nothing"
    for phase, inputs, expected in phases:
        result.error = max(result.error, _compare(phase(model, inputs), expected))
        report = dtm.explain(model)
        result.fallbacks = sorted({*result.fallbacks, *report.fallbacks})
        result.compilations = report.compilations
        for each in report.eager_modules:
            result.eager_modules[each.module] = f"{each.source}: {each.reason}"


def _examine(name, has_mesh, finds_plan):
    result = Result(name)
    try:
        model, phases = _on_one_device(name, result)
    except Exception as error:
        return _ended(Outcome.DOES_NOT_RUN, error, result)
    if not has_mesh:
        return result
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", dtm.PlanWarning)
        try:
            _on_the_mesh(model, phases, result, finds_plan)
        except _Mismatch as error:
            _ended(Outcome.WRONG, error, result)
        except Exception as error:
            _ended(Outcome.ERROR if isinstance(error, dtm.Error) else Outcome.CRASH, error, result)
    result.warnings = [str(each.message) for each in caught if each.category is dtm.PlanWarning]
    if result.outcome is Outcome.RUNS:
        # A report describes only the last call, and an earlier one may have been eager.
        is_eager = result.eager_modules or any("run eagerly" in each for each in result.warnings)
        result.outcome = Outcome.EAGER if is_eager else Outcome.WHOLE
    return result


def examine(name, has_mesh=True, finds_plan=False):
    """On each of two ranks: the `Result` of an architecture. With no mesh, only one device runs."""
    transformers.logging.set_verbosity_error()
    with warnings.catch_warnings(action="ignore"):
        result = _examine(name, has_mesh, finds_plan)
    # Planning searches all live objects, and the imported models pile up.
    gc.collect()
    gc.freeze()
    return result
