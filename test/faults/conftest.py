"""No rank uses or fills the user's cache of programs, or leaves a reproducer there."""

import os

os.environ["DTENSOR_MLIR_CACHE_MB"] = "0"
os.environ["DTENSOR_MLIR_REPRODUCERS"] = "none"
# malloc counts the free blocks in its per-thread cache as used, which would look like a leak.
os.environ["GLIBC_TUNABLES"] = "glibc.malloc.tcache_count=0"
