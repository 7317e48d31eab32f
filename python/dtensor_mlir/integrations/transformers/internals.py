"""Every use of transformers' private APIs."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..._core.patching import Patches, wrapping
from ...errors import Error
from .deferred import Deferred
from .weight_files import write_safetensors


class Problems(NamedTuple):
    """What keeps a checkpoint from filling a model, by the names of the model's tensors."""

    missing: list[str]
    # The checkpoint's shape and the model's.
    misshapen: dict[str, tuple[torch.Size, torch.Size]]
    # The error of each conversion that failed, such as stacking the experts.
    inconvertible: dict[str, str]


def _problems(model: Any, info: Any) -> Problems:
    """Reads transformers' loading info. A tied weight is not missing if its twin was loaded."""
    source_of = model.all_tied_weights_keys
    loaded = {
        source_of.get(name, name)
        for name in (*source_of, *source_of.values())
        if name not in info.missing_keys
    }
    optional = model._keys_to_ignore_on_load_missing or ()
    missing = [
        name
        for name in sorted(info.missing_keys - info.conversion_errors.keys())
        if source_of.get(name, name) not in loaded
        and not any(re.search(pattern, name) for pattern in optional)
    ]
    misshapen = {name: (theirs, ours) for name, theirs, ours in sorted(info.mismatched_keys)}
    return Problems(missing, misshapen, info.conversion_errors)


class Loading(NamedTuple):
    """How `from_pretrained` loads a checkpoint under `LOADING`.

    Attributes:
        wrap: gives what to load in place of each tensor of the memory-mapped files.
        check: called before any memory is spent on the weights that the checkpoint lacks.
    """

    wrap: Callable[[torch.Tensor], torch.Tensor]
    check: Callable[[Problems], None]


def _loading_through(original: Callable[..., Any], loading: Loading) -> Callable[..., Any]:
    def load(*, model: Any, state_dict: dict[str, Any], load_config: Any, **rest: Any) -> Any:
        if load_config.hf_quantizer is not None:
            raise Error("a quantized checkpoint cannot be compiled; load one with float weights")
        wrapped = {key: loading.wrap(stored[...]) for key, stored in state_dict.items()}
        info, offloaded = original(model=model, state_dict=wrapped, load_config=load_config, **rest)
        loading.check(_problems(model, info))
        return info, offloaded

    return load


LOADING: Patches[Loading] = Patches("while transformers loads a checkpoint")
LOADING.add(
    "transformers.modeling_utils:convert_and_load_state_dict_in_model",
    replace=_loading_through,
    reason="Each rank would read and convert every weight, and not only its own shards.",
)


def _with_stand_ins(state: dict[str, Any], make: Callable[[Deferred], Any]) -> dict[str, Any]:
    made = {id(each): make(each) for each in state.values() if isinstance(each, Deferred)}
    return {name: made.get(id(each), each) for name, each in state.items()}


def _without_tied(original: Callable[..., Any], state: dict[str, Any], model: Any) -> Any:
    kept = original(_with_stand_ins(state, lambda _: torch.empty(1, device="cpu")), model)
    return {name: state[name] if isinstance(state[name], Deferred) else kept[name] for name in kept}


def split_into_files(original: Callable[..., Any], state: dict[str, Any], **options: Any) -> Any:
    sized = _with_stand_ins(state, lambda t: torch.empty(t.shape, dtype=t.dtype, device="meta"))
    return original(sized, **options)


def _write_file(original: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> None:
    is_lazy = any(isinstance(each, Deferred) for each in tensors.values())
    (write_safetensors if is_lazy else original)(tensors, *args, **kwargs)


SAVING: Patches[None] = Patches("while the first rank saves a planned model")
SAVING.add(
    "transformers.modeling_utils:remove_tied_weights_from_state_dict",
    replace=wrapping(_without_tied),
    reason="It finds tied weights by their addresses, which lazy tensors lack.",
    optional=True,
)
SAVING.add(
    "transformers.modeling_utils:split_torch_state_dict_into_shards",
    replace=wrapping(split_into_files),
    reason="It would take all lazy tensors for views of one storage, and put them in one file.",
    optional=True,
)
SAVING.add(
    "transformers.modeling_utils:safe_save_file",
    "safetensors.torch:save_file",
    replace=wrapping(_write_file),
    reason="It needs the values of all the tensors of a file at once.",
    optional=True,
)
