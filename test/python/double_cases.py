"""Which tests run for the GPU target, on the test double for CUDA; see conftest.py."""

from fnmatch import fnmatch

# In every run of the suite.
CHOSEN = ()

# Not even with --double=all.
CPU_ONLY = ()


def is_chosen(name):
    return any(fnmatch(name, pattern) for pattern in CHOSEN)


def is_cpu_only(name):
    return any(fnmatch(name, pattern) for pattern in CPU_ONLY)
