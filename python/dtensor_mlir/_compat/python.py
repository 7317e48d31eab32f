"""The differences between the supported versions and builds of Python."""

import ctypes
import os
import sys

# Which word of a `_PyInterpreterFrame` is its function.
FUNCTION_FIELD = 0 if sys.version_info < (3, 12) else 2
# The instruction before which the stack has a call's function and all its arguments.
CALL_INSTRUCTION = "PRECALL" if sys.version_info < (3, 12) else "CALL"

# From <linux/memfd.h>. Code that finds `os.memfd_create` counts on these being beside it.
_FLAGS = {"MFD_CLOEXEC": 1, "MFD_ALLOW_SEALING": 2, "MFD_HUGETLB": 4}


def _memfd_create(name: str, flags: int = _FLAGS["MFD_CLOEXEC"]) -> int:
    descriptor = int(ctypes.CDLL(None, use_errno=True).memfd_create(os.fsencode(name), flags))
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def add_missing_functions() -> None:
    """Adds `os.memfd_create` to a Python that was built without it, as conda-forge's is."""
    if not hasattr(os, "memfd_create"):
        vars(os).update(_FLAGS, memfd_create=_memfd_create)
