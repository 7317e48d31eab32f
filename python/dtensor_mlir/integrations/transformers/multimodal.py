"""What models that take images or audio need beyond their `forward`.

`generate` calls methods such as `get_image_features` directly. They mix their children's results
with parameters, such as LLaVA-NeXT's `image_newline`, which are DTensors after planning. So they
run in the global view, as they do when an eager `forward` calls them.
"""

import functools
import inspect
import re
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from ..._core.branches import CHECKS_WITH_MESSAGES
from ..._tracing.patches import TRACING, Listeners
from ..._tracing.restarts import FoundSetup
from ...parallelize import region_of
from .masks import is_model

# The last is a model's own decoding loop, which may also run a codec.
_COMPUTING_METHOD = re.compile(r"get_\w+_features|\w*prepare\w*_encoder_\w*for_generation|_sample")

# It checks that a prompt has a token for each of an image's features, and formats their number.
_CHECK_MODULE, _CHECK = "transformers.utils.import_utils", "torch_compilable_check"
CHECKS_WITH_MESSAGES.add((_CHECK_MODULE, _CHECK))


def _hiding_from_checks(is_tracing: Callable[..., bool], _: object) -> Callable[..., bool]:
    def answer(*args: Any, **kwargs: Any) -> bool:
        return sys._getframe(1).f_code.co_name != _CHECK and is_tracing(*args, **kwargs)

    return answer


def _before_tracing(install: Callable[..., None], trace: Listeners) -> Callable[..., None]:
    def restart(model: nn.Module, **options: Any) -> None:
        # A planned model outlives the trace, so the next attempt finds its hooks.
        if trace.context.is_current() and not trace.context.exported and region_of(model):
            raise FoundSetup(functools.partial(install, model, **options))
        install(model, **options)

    return restart


TRACING.add(
    f"{_CHECK_MODULE}:is_tracing",
    replace=_hiding_from_checks,
    reason="While it is traced, transformers' check drops its message and its exception's class.",
    optional=True,
)
TRACING.add(
    "transformers.utils.output_capturing:install_all_output_capturing_hooks",
    replace=_before_tracing,
    reason="The first call that asks for hidden states adds hooks. After such a change to a "
    "module no check can be compiled, and the next call would compile again.",
    optional=True,
)


@functools.cache
def _wrap_method(kind: type, name: str) -> None:
    original = vars(kind)[name]

    @functools.wraps(original)
    def method(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if (region := region_of(self)) is None:
            return original(self, *args, **kwargs)
        return region.call_method(original, self, *args, **kwargs)

    setattr(kind, name, method)


def enable(module: nn.Module) -> None:
    """Wraps the methods on their classes, so that copies of a planned model have them too."""
    for kind in {kind for each in filter(is_model, module.modules()) for kind in type(each).mro()}:
        # The mixin's own methods use no parameter, and every language model calls them.
        for name, value in list(vars(kind).items()) if kind.__name__ != "GenerationMixin" else ():
            if inspect.isfunction(value) and _COMPUTING_METHOD.fullmatch(name):
                _wrap_method(kind, name)
