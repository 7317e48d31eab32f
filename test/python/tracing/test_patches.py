"""Each entry in the table of patches has a check that passes with it, and fails without it."""

import collections
import contextlib
import functools
import importlib
import inspect
import logging
import operator
import re
import sys
import tempfile
import time
import types
import warnings
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, experimental
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.attention.varlen import varlen_attn
from torch.utils import _pytree
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import attention_calls
import dtensor_mlir as dtm
from dtensor_mlir._compat.pytorch import VALIDATION_HELPERS
from dtensor_mlir._core import patching
from dtensor_mlir._lowering import random
from dtensor_mlir.integrations.transformers.deferred import Deferred, reader
from dtensor_mlir.integrations.transformers.internals import SAVING
from hugging_face import small
from ranks import mesh_of, on

pytestmark = pytest.mark.no_gpu

# test_eager_modules.py checks the patches for eager modules.
SECTIONS = [each for each in patching.TABLE if "eager module" not in each.when]
PATCHES = {patch.target: (each, patch) for each in SECTIONS for patch in each.entries}
MESH = "torch.distributed.device_mesh:DeviceMesh"
DTENSOR = "torch.distributed.tensor:DTensor"
CHECKPOINT = "torch.utils.checkpoint"
FLEX = "torch.nn.attention.flex_attention"
CHECKS = {}


def checks(*targets):
    def register(check):
        CHECKS.update(dict.fromkeys(targets, check))
        return check

    return register


class Stop(Exception):
    pass


def traced(function, symbolic=False):
    """What `function` returns while tracing, given a vector of 6. Nothing is compiled."""

    def stopping(x):
        raise Stop(function(x))

    with pytest.raises(Stop) as stop:
        if symbolic:
            dtm.export(stopping, (torch.ones(6),), mesh={"tp": 2}, symbolic=["x.0"])
        else:
            dtm.compile(stopping, mesh=mesh_of(tp=2))(torch.ones(6))
    return stop.value.args[0]


def graph_of(function, *args):
    return str(dtm.export(function, args, mesh={"tp": 2}))


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.factor, self.has_run = 2.0, True

    def forward(self, x):
        self.has_run = True
        return x * self.factor


@checks("torch.nn:Module.__getattribute__")
def a_changed_attribute_is_noticed():
    compiled = dtm.compile(model := Scaled())
    compiled(torch.ones(1))
    model.factor = 3.0
    assert compiled(torch.ones(1)) == 3


@checks("torch:_check_with")
def a_check_of_values_is_traced():
    assert "cf.assert" in graph_of(lambda x: [torch._check(x.all().item()), x], torch.ones(2))


@checks(*VALIDATION_HELPERS)
def a_distribution_validates_in_the_program():
    def function(x):
        return torch.distributions.Normal(0.0, x, validate_args=True).log_prob(x)

    assert "cf.assert" in graph_of(function, torch.ones(2))


@checks("torch.nn:Module.__setattr__")
def an_assignment_that_changed_nothing_is_repeated():
    compiled = dtm.compile(model := Scaled())
    compiled(torch.ones(1))
    model.has_run = False
    compiled(torch.ones(1))
    assert model.has_run


@checks("importlib._bootstrap:_find_and_load")
def a_module_that_is_first_imported_keeps_real_tensors():
    def function(x):
        import imported_late

        return x * imported_late.scale

    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(sys.modules):
        Path(folder, "imported_late.py").write_text("import torch\nscale = torch.arange(3)")
        with mock.patch.object(sys, "path", [*sys.path, folder]):
            assert dtm.compile(function)(torch.ones(3)).tolist() == [0, 1, 2]


class Shown(logging.Handler):
    def emit(self, *_):
        self.at = time.time()


@checks("logging:Logger.handle")
def pytorch_may_log():
    (logger := logging.Logger("")).addHandler(Shown())
    # `no_grad` is trusted, and here it calls the logger.
    warn = torch.no_grad()(logger.warning)
    assert dtm.compile(lambda x: (warn("message"), x + 1)[1])(torch.ones(1)) == 2


@checks("warnings:_showwarnmsg")
def the_code_may_warn():
    with warnings.catch_warnings(action="always"):
        warnings.showwarning = Shown().emit
        assert (
            dtm.compile(lambda x: (warnings.warn("", stacklevel=1), x + 1)[1])(torch.ones(1)) == 2
        )


@checks("torch:get_rng_state", "torch:set_rng_state")
def a_restored_generator_repeats_its_values():
    def draw_twice(x):
        state, first = torch.get_rng_state(), torch.rand_like(x)
        torch.set_rng_state(state)
        return first, torch.rand_like(x)

    assert torch.equal(*dtm.compile(draw_twice)(torch.ones(6)))


@checks("torch.compiler:_is_compiling_flag")
def libraries_see_that_they_are_compiled():
    assert traced(lambda _: torch.compiler.is_compiling())


def is_refused(message, call):
    mesh, group = mesh_of(tp=2), mesh_of(tp=2).get_group()
    with pytest.raises(dtm.Error, match=re.escape(message)):
        traced(lambda x: call(mesh, group, x))


for target, message, call in [
    ("torch.distributed:get_rank", "(get_rank)", lambda *_: dist.get_rank()),
    ("torch.distributed:ProcessGroup.rank", "(rank)", lambda _, group, x: group.rank()),
    (f"{MESH}.get_rank", "(get_rank)", lambda mesh, *_: mesh.get_rank()),
    (f"{MESH}.get_local_rank", "(get_local_rank)", lambda mesh, *_: mesh.get_local_rank()),
    (f"{MESH}.get_coordinate", "(get_coordinate)", lambda mesh, *_: mesh.get_coordinate()),
    ("torch.distributed:ProcessGroup.size", "number of ranks", lambda _, group, x: group.size()),
    (f"{MESH}.size", "number of ranks", lambda mesh, *_: mesh.size()),
    (f"{MESH}.shape", "number of ranks", lambda mesh, *_: mesh.shape),
    (f"{DTENSOR}.from_local", "from_local has no", lambda mesh, _, x: DTensor.from_local(x, mesh)),
    (
        "torch.distributed.tensor.experimental._func_map:pytree",
        "torch's own local_map",
        lambda _, group, x: experimental.local_map(torch.neg, [Shard(0)])(x),
    ),
]:
    CHECKS[target] = functools.partial(is_refused, message, call)


def gives_a_whole_traced_tensor(method, *args):
    enclosed = distribute_tensor(torch.ones(6), mesh_of(tp=2), [Shard(0)])
    assert repr(traced(lambda _: getattr(enclosed, method)(*args))).startswith("Traced(shape=(6,)")


for method, *args in [("redistribute", None, [Replicate()]), ("full_tensor",), ("to_local",)]:
    CHECKS[f"{DTENSOR}.{method}"] = functools.partial(gives_a_whole_traced_tensor, method, *args)


@checks(
    f"{FLEX}:flex_attention_hop",
    f"{FLEX}:_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG",
    f"{FLEX}:_validate_device",
    f"{FLEX}:_apply_kernel_options",
    f"{FLEX}:_create_empty_block_mask",
)
def flex_attention_with_no_mask_is_plain_attention():
    q = torch.ones(1, 2, 6, 8, requires_grad=True)
    graph = graph_of(lambda q: flex_attention(q, q, q), q)
    assert "compute.attention" in graph and "xi1>" not in graph


@checks(f"{FLEX}:BlockMask.as_tuple", f"{FLEX}:_create_sparse_block_from_block_mask")
def a_causal_block_mask_is_recognized():
    def attend(q):
        mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, 6, 6, "cpu", BLOCK_SIZE=2)
        return flex_attention(q, q, q, block_mask=mask)

    graph = graph_of(attend, torch.ones(1, 2, 6, 8))
    assert attention_calls.describe(graph) == {"causal offset"}


@checks(f"{FLEX}:setup_compilation_env")
def flex_attention_leaves_dynamos_settings_alone():
    def modify(score, *_):
        assert not torch._dynamo.config.allow_empty_graphs
        return score

    graph_of(lambda q: flex_attention(q, q, q, modify), torch.ones(1, 2, 6, 8))


def acts_as_a_number(use, number):
    assert traced(lambda x: use(number(x.shape[0])), symbolic=True) == use(number(6))


USES = {
    "__getattribute__": lambda n: isinstance(n, int | float),
    "__repr__": lambda n: repr(n),
    "__format__": lambda n: f"{n:5}",
    **{
        name: lambda n, name=name: type(getattr(operator, name)(n, 4))
        for name in ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__")
    },
}
for kind, number in {"SymInt": lambda n: n, "SymFloat": lambda n: n / 2}.items():
    for name, use in USES.items():
        CHECKS[f"torch:{kind}.{name}"] = functools.partial(acts_as_a_number, use, number)


@checks("transformers.integrations.sdpa_attention:use_gqa_in_sdpa")
def masked_attention_shares_its_key_heads():
    layer = types.SimpleNamespace(num_key_value_groups=2)
    tensors = torch.ones(1, 4, 6, 8), torch.ones(1, 2, 6, 8), torch.ones(1, 1, 6, 6).bool()
    graph = graph_of(lambda q, k, mask: sdpa_attention_forward(layer, q, k, k, mask), *tensors)
    assert re.search(r"compute\.attention .*1x2x6x8", graph)


@checks("transformers.utils.import_utils:is_tracing")
def a_check_of_transformers_keeps_its_message():
    def function(x):
        transformers.utils.torch_compilable_check(x.sum() > 0, f"{x.sum()} is no count")
        return x

    assert "... is no count" in graph_of(function, torch.ones(2))


@checks("transformers.utils.output_capturing:install_all_output_capturing_hooks")
def hooks_for_hidden_states_are_added_before_tracing():
    def stop(*_):
        raise Stop(hooks_at_start[-1])

    model = dtm.parallelize_module(small("llama", num_hidden_layers=1), mesh_of(tp=2), {})
    hooks, hooks_at_start = model.model.layers[0]._forward_hooks, []
    model.model.register_forward_pre_hook(lambda *_: hooks_at_start.append(len(hooks)))
    model.model.embed_tokens.register_forward_pre_hook(stop)
    with pytest.raises(Stop, match="1"):
        model(torch.tensor([[1]]), output_hidden_states=True)


@checks(
    "transformers.cache_utils:DynamicSlidingWindowLayer.get_mask_sizes",
    "transformers.cache_utils:StaticSlidingWindowLayer.get_mask_sizes",
)
def one_graph_serves_every_length_below_a_window():
    def sizes(x):
        dynamic = transformers.cache_utils.DynamicSlidingWindowLayer(sliding_window=8)
        static = transformers.cache_utils.StaticSlidingWindowLayer(20, sliding_window=8)
        dynamic.cumulative_length = static.cumulative_length_int = x.shape[0]
        return x + sum(dynamic.get_mask_sizes(1) + static.get_mask_sizes(1))

    # A branch on the size narrows its range, which the function's signature states.
    options = {"mesh": {"tp": 2}, "symbolic": {"x.0": dtm.Size("n", most=7)}}
    graphs = (str(dtm.export(f, (torch.ones(4),), **options)) for f in (sizes, lambda x: x + 1))
    ours, plain = (re.search(r": index \{.*?\}", graph)[0] for graph in graphs)
    assert ours == plain


@checks("transformers.modeling_utils:convert_and_load_state_dict_in_model")
def loading_is_checked():
    with tempfile.TemporaryDirectory() as folder:
        with mock.patch.object(dist, "get_rank", return_value=0):  # Only rank 0 would write.
            small("llama").save_pretrained(folder)
        with pytest.raises(dtm.Error, match=r"'score\.weight' is missing"):
            dtm.from_pretrained(transformers.LlamaForSequenceClassification, folder, mesh_of(tp=2))


@checks(
    "transformers.modeling_utils:remove_tied_weights_from_state_dict",
    "transformers.modeling_utils:split_torch_state_dict_into_shards",
    "transformers.modeling_utils:safe_save_file",
    "safetensors.torch:save_file",
)
def lazy_tensors_are_saved():
    model = small("llama", num_hidden_layers=1)
    lazy = {name: Deferred(each, reader(each)) for name, each in model.state_dict().items()}
    with tempfile.TemporaryDirectory() as folder, SAVING.applied(None):
        with mock.patch.object(dist, "get_rank", return_value=0):
            model.save_pretrained(folder, state_dict=dict(lazy), max_shard_size="1KB")
        assert len(list(Path(folder).glob("*.safetensors"))) > 8
        safetensors.torch.save_file(lazy, f"{folder}/all")


def joint_graph_of(function, **options):
    weight = torch.ones(4, 4, requires_grad=True)

    def run(x, weight):
        rows = dtm.redistribute(x, Shard(0))
        return checkpoint(lambda x: function(x, weight).sin(), rows, **options)

    x = torch.ones(4, 4, requires_grad=True)
    return str(dtm.export(run, (x, weight), mesh={"tp": 2}, backward=True))


@checks(f"{CHECKPOINT}:_CheckpointFrame.__init__")
def a_recomputation_is_marked():
    assert "dtensor.recomputation" in joint_graph_of(torch.mm, use_reentrant=False)


@checks(
    f"{CHECKPOINT}:CheckpointFunction.forward",
    f"{CHECKPOINT}:detach_variable",
    "torch.autograd:backward",
    "torch.autograd:_is_checkpoint_valid",
)
def a_reentrant_checkpoint_is_differentiated():
    graph = joint_graph_of(lambda x, weight: x.to_local() @ weight, use_reentrant=True)
    assert "dtensor.recomputation" in graph and "dtensor.gradient_of = 1" in graph


@checks(
    f"{CHECKPOINT}:_CachingTorchDispatchMode.__torch_dispatch__",
    f"{CHECKPOINT}:_CachedTorchDispatchMode.__torch_dispatch__",
)
def a_selective_checkpoint_saves_what_it_names():
    def function(x, weight):
        return (x @ weight * torch.rand(4, 4)).sin() * torch.rand_like(x)

    def count(*ops):
        """How often the second draw is made, and the matmuls."""
        contexts = functools.partial(create_selective_checkpoint_contexts, list(ops))
        graph = joint_graph_of(function, use_reentrant=False, context_fn=contexts)
        return graph.count(f"constant {2 * random._GAMMA % 2**64} "), graph.count('"reduction"')

    assert count() == (2, 4)
    assert count(torch.ops.aten.mm.default, torch.ops.aten.rand.default) == (2, 3)


Pair = collections.namedtuple("Pair", "x y")
_pytree._register_namedtuple(Pair, serialized_type_name="tests.Pair")


class Adding(nn.Module):
    def forward(self, pair):
        return pair.x + pair.y


@checks(
    "torch._export.serde.serialize:treespec_loads",
    "torch._export.serde.serialize:deserialize_torch_artifact",
)
def a_program_loads_without_its_classes():
    known = _pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE
    with tempfile.NamedTemporaryFile(suffix=".pt2") as file:
        program = torch.export.export(Adding(), (Pair(torch.ones(2), torch.ones(2)),))
        torch.export.save(program, file.name)
        with mock.patch.dict(known), mock.patch.dict(sys.modules, {__name__: None}):
            del known["tests.Pair"]
            assert '"pair.x"' in str(dtm.export_program(file.name, mesh={"tp": 2}))


@checks("torch.nn.attention.varlen:torch.ops.torch_attn._varlen_attn")
def packed_attention_is_compiled():
    def attend(x, starts):
        return varlen_attn(x, x, x, starts, starts, 4, 4)

    starts = torch.tensor([0, 4, 6], dtype=torch.int32)
    assert "compute.attention" in str(
        dtm.export(attend, (torch.ones(6, 2, 8), starts), mesh={"tp": 2})
    )


@pytest.mark.parametrize("target", PATCHES)
@on("two_ranks")
def test_each_patch_has_its_target_and_is_needed(target):
    section, patch = PATCHES[target]
    importlib.import_module(target.partition(":")[0])
    assert patch.locate() is not None
    CHECKS[target]()
    others = [each for each in section.entries if each is not patch]
    failures = Exception, pytest.fail.Exception
    with mock.patch.object(section, "entries", others), pytest.raises(failures):
        CHECKS[target]()


def test_no_patch_has_left_the_table():
    # From PyTorch 2.16 there is no such flag.
    assert CHECKS.keys() - PATCHES.keys() <= {"torch.compiler:_is_compiling_flag"}


@pytest.mark.parametrize("failure", [None, ValueError, KeyboardInterrupt])
def test_everything_is_restored_after_a_trace(failure):
    def attributes():
        places = {target: patch.locate() for target, (_, patch) in PATCHES.items()}
        return {
            t: (name in vars(o), inspect.getattr_static(o, name)) for t, (o, name) in places.items()
        }

    def function(x):
        look()
        if failure:
            raise failure
        return x + 1

    # An optional patch applies only once its module has been imported.
    for target in PATCHES:
        importlib.import_module(target.partition(":")[0])
    before, during = attributes(), {}
    # A cached function is not recorded, so what it does is not taken back.
    look = functools.cache(lambda: during.update(attributes()))
    with pytest.raises(failure) if failure else contextlib.nullcontext():
        dtm.export(function, (torch.ones(6),), mesh={"tp": 2}, symbolic=["x.0"])
    changed = {target for target in PATCHES if during[target] != before[target]}
    assert changed == {t for t, (section, _) in PATCHES.items() if "tracing" in section.when}
    assert attributes() == before


def test_a_target_that_has_gone_is_an_error_and_undoes_the_patches_before_it(monkeypatch):
    monkeypatch.setattr(patching, "TABLE", [])
    section, original = patching.Patches("in this test"), torch.get_rng_state
    section.add("torch:get_rng_state", "torch:Gone.method", replace=lambda *_: None, reason="")
    with pytest.raises(dtm.Error, match=r"it has no Gone\.method"), section.applied(None):
        pass
    assert torch.get_rng_state is original
