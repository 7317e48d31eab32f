"""Decides which Python code is recorded, and which other code is known to be pure.

Pure code reads nothing but its arguments and PyTorch's settings, and changes nothing but its
arguments. All Python code is recorded unless it is listed here as pure. Native code cannot be
recorded, so it is refused unless it is listed.
"""

import enum
import functools
import importlib.util
import os
import re
import site
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from types import BuiltinFunctionType, CodeType
from typing import Any

_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_INSTALLED = _STANDARD_LIBRARY, site.getusersitepackages(), *site.getsitepackages()
_OUR_FOLDER = f"{Path(__file__).parents[2]}{os.sep}"

# The Python code that is trusted, as patterns for the rest of a file's path. Of PyTorch, that is
# all that builds ops and their derivatives.
_TRUSTED_PACKAGES = {
    "torch": r"""/(_|(amp|autograd|backends|compiler|cpu|distributed|export|fft|func|fx|jit|linalg
            |masked|nested|onnx|profiler|signal|sparse|special)/
        |(functional|library|overrides|random|storage|torch_version|types|return_types)\.py
        |(accelerator|cuda)/(__init__|_utils|graphs|nvtx|random|amp/)
        |nn/(_|attention/|functional|grad|init|parameter)
        |utils/(_|checkpoint|hooks|weak))""",
    "numpy": r"/(?!random|lib/_?(npyio|format|datasource)|_?core/memmap)",
    # PyTorch calls these.
    **dict.fromkeys(("sympy", "mpmath", "optree", "typing_extensions"), r"/|\.py"),
}
# These parts of PyTorch are models' code like any other.
_LAYERS = "/nn/", "/ao/", "/distributions/"
# These keep caches or registries that never change a result.
_TRUSTED_STANDARD = re.compile(r"(re/|importlib|zipimport|(abc|inspect|typing|warnings)\b)")

_WEAK_CALLBACKS = {
    "WeakKeyDictionary.__init__.<locals>.remove",
    "WeakValueDictionary.__init__.<locals>.remove",
    "WeakSet.__init__.<locals>._remove",
}
# These functions of the standard library make a class with `exec`, or cache a fact about one.
_TRUSTED_FUNCTIONS = {"namedtuple", "_process_class", "_slotnames"}

_PURE_NATIVE_MODULES = {
    *("builtins", "types", "typing", "_typing", "_abc", "_weakref", "weakref", "_contextvars"),
    *("math", "cmath", "decimal", "_statistics", "numpy", "array", "_bisect", "_heapq"),
    *("operator", "_operator", "itertools", "functools", "_functools", "collections"),
    *("_collections", "re", "_sre", "_string", "unicodedata", "_codecs", "_json", "_struct"),
    *("binascii", "zlib", "_warnings", "_thread", "optree"),
    *("_hashlib", "_blake2", "_md5", "_sha1", "_sha2", "_sha3", "_sha256", "_sha512"),
}
_IMPURE_FUNCTIONS = re.compile(
    r"""builtins\.(print|input|breakpoint|exec|memoryview)
    |_thread\.(start_new\w*|interrupt_main|exit\w*|\w+\.locked)
    |functools\..*\.cache_(clear|info)
    |inspect\.(stack|currentframe|trace)|importlib\.reload
    |numpy\.(random\b.*|.*(fromfile|tofile|dump))
    |torch\.(set_|use_)\w+
    |torch\._C\.(Generator(\.(?!device).*)?|_set_(?!grad_enabled)\w+|_(cuda|accelerator)_(?!is|has)\w+
        |_distributed_c10d\.\w*Store\b.*|PyTorchFile.*|Script(?!Function).*)""",
    re.VERBOSE,
)
_PURE_FUNCTIONS = re.compile(
    r"""torch\b.*|sys\.(exc_info|exception|intern|getrecursionlimit|getsizeof|audit|gettrace)
    |posix\.(fspath|_path_normpath|cpu_count)|(datetime\.timedelta|_io\.StringIO)\b.*""",
    re.VERBOSE,
)

# Random numbers are the same in each call if the code itself makes the generator, with a seed.
_GENERATORS = {
    *("_random.Random", "numpy.random.mtrand.RandomState", "numpy.random._generator.Generator")
}
MAKES_GENERATOR = {*_GENERATORS, "numpy.random.default_rng"}

# Functions that report a setting. Later calls must give the same answer.
_SETTING = re.compile(
    r"""torch\b.*\.(_?(is|are|get)_\w+|(?!_?set_)\w+_(enabled|allowed)|initial_seed)
    |_thread\.get_\w+""",
    re.VERBOSE,
)
# These need no guard. Either they never change, or programs are looked up by them anyway, or the
# tracer sets them.
_FIXED_SETTINGS = re.compile(
    r""".*(available|built|supported|compiling|exporting|scripting|tracing|capturing|onnx|grad_enabled
    |autocast|default_dtype|rng_state|rank|world_size|coordinate|fastpath|is_tensor|device_(capability|name
    |properties|module)|_(cudnn|mkldnn)_enabled|_torch_function_|_dispatch_|functorch).*""",
    re.VERBOSE,
)


class Code(enum.Enum):
    RECORDED = enum.auto()
    TRUSTED = enum.auto()
    # The standard library, and the rest of PyTorch. Trusted code uses these too.
    AS_ITS_CALLER = enum.auto()


@functools.cache
def _folder_around(package: str) -> str:
    spec = importlib.util.find_spec(package)
    path = Path(spec.origin if spec and spec.origin else os.devnull)
    return f"{path.parents[1 if path.stem == '__init__' else 0]}{os.sep}"


@functools.cache
def kind_of_file(file: str) -> Code:
    if file.startswith(_OUR_FOLDER):
        return Code.TRUSTED
    for package, pattern in _TRUSTED_PACKAGES.items():
        folder = _folder_around(package) + package
        if file.startswith(folder) and re.match(pattern, file[len(folder) :], re.VERBOSE):
            return Code.TRUSTED
    if file.startswith(folder := f"{_folder_around('torch')}torch{os.sep}"):
        is_layer = file.startswith(_LAYERS, len(folder) - 1)
        return Code.RECORDED if is_layer else Code.AS_ITS_CALLER
    name = file.removeprefix(_STANDARD_LIBRARY).removeprefix("<frozen ")
    if name == file or name.startswith(("site-packages", "dist-packages")):
        return Code.RECORDED
    return Code.TRUSTED if _TRUSTED_STANDARD.match(name) else Code.AS_ITS_CALLER


def kind_of(code: CodeType) -> Code:
    file, name = code.co_filename, code.co_qualname
    # These are the methods that `dataclass` and `namedtuple` write.
    if file == "<string>" and (name.startswith("__create_fn__") or "_cls" in code.co_varnames):
        return Code.AS_ITS_CALLER
    # These run whenever an object dies, such as one of the tracer's own.
    if name in _WEAK_CALLBACKS:
        return Code.TRUSTED
    kind = kind_of_file(file)
    return Code.TRUSTED if kind is Code.AS_ITS_CALLER and name in _TRUSTED_FUNCTIONS else kind


def is_trusted_class(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return file is not None and kind_of_file(file) is Code.TRUSTED


def name_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def is_generator(kind: type) -> bool:
    return name_of(native_base(kind)) in _GENERATORS


def is_installed(file: str) -> bool:
    return file.startswith(_INSTALLED)


@functools.lru_cache(maxsize=4096)
def is_pure(name: str, is_native: bool) -> bool:
    """Whether the native or trusted function or class with the qualified `name` is pure."""
    if _IMPURE_FUNCTIONS.fullmatch(name):
        return False
    is_listed = name.partition(".")[0] in _PURE_NATIVE_MODULES or _PURE_FUNCTIONS.fullmatch(name)
    return not is_native or bool(is_listed)


@functools.lru_cache(maxsize=4096)
def reports_setting(name: str) -> bool:
    return bool(_SETTING.fullmatch(name)) and not _FIXED_SETTINGS.fullmatch(name)


_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


def is_mutable_class(kind: type) -> bool:
    return not kind.__flags__ & _IMMUTABLE_TYPE


def _native_base(kind: type) -> type:
    """The nearest base class that is written in C, which is `object` for a plain class."""
    return next(
        base
        for base in kind.__mro__
        if not (base.__flags__ & _HEAP_TYPE and is_mutable_class(base))
        or isinstance(vars(base).get("__new__"), BuiltinFunctionType)
        or base.__bases__[0].__name__ == "pybind11_object"
    )


native_base: Callable[[type], Any] = functools.lru_cache(maxsize=4096)(_native_base)
