"""Estimates how long a launch takes on an H100, from the compiler's remark on it.

An estimate is a fixed cost per launch, plus the longer of the times for its arithmetic and for its
memory traffic. The constants are fitted to timings on one H100 80GB.
"""

from collections.abc import Mapping

Counts = Mapping[str, int]

_BYTES_PER_SECOND = 3.2e12
# The fixed seconds of a kernel launch in a CUDA graph, of a matmul call and of an attention call.
_LAUNCH, _MATMUL_CALL, _ATTENTION_CALL = 1.1e-6, 4.5e-6, 7e-6
# Those of a matmul with a long sum and a small result, for which cuBLASLt splits the sum, and of
# all the matmuls that run side by side.
_SPLIT_MATMUL_CALL, _SIDE_BY_SIDE_CALLS = 7e-6, 9e-6

# These are fitted to a hand-written decoding step, whose methods our kernels follow: the fixed
# seconds of a skinny matmul and of the attention, and what either saves by starting early.
_SKINNY_LAUNCH, _DECODE_LAUNCH, _OVERLAP = 3.9e-6, 5.6e-6, 1e-6
# The fraction of the memory bandwidth that a skinny matmul reaches, and loses with each more token.
_SKINNY_SHARE, _SKINNY_SHARE_PER_TOKEN = 0.935, 0.011

# FLOP/s of a large matmul. Only bf16 was timed; f32 and f64 are guessed from the chip's peak.
_MATMUL_RATES = {"bf16": 790e12, "f16": 790e12}
_WIDE_MATMUL_RATE = 50e12
# The fraction of that rate that CUTLASS's grouped GEMM reaches when the groups divide the rows, and
# when they divide the contracted dimension, as for a weight's gradient.
_GROUPED_ROWS_SHARE, _GROUPED_TERMS_SHARE = 0.62, 0.41
# The same for cuDNN's convolutions. It is a guess, since they were timed only with transposes.
_CONVOLUTION_SHARE = 0.5

# FLOP/s of cuDNN's forward and backward, by whether it is causal and whether it reads a mask.
_ATTENTION_RATES = {
    (True, False): (465e12, 311e12),
    (False, False): (465e12, 311e12),
    (True, True): (240e12, 170e12),
    (False, True): (356e12, 268e12),
}

# The fraction of the memory bandwidth that a generated kernel reaches, and that a transpose does
# without tiles.
_KERNEL_SHARE, _TRANSPOSE_SHARE = 0.8, 0.25
# The scalar ops per second of the whole device, and of one thread, whose ops depend on each other.
_OPS_PER_SECOND, _THREAD_OPS_PER_SECOND = 15e12, 0.25e9
_RESIDENT_THREADS, _WIDEST_LOAD, _LOAD_LATENCY = 132 * 2048, 16, 0.5e-6

# The latency and bandwidth of NCCL over NVLink. These are published figures, not our timings.
_COLLECTIVE_CALL, _LINK_BYTES_PER_SECOND = 22e-6, 370e9


def _matmul_call(name: str, counts: Counts) -> float:
    if "Together" in counts:
        return _SIDE_BY_SIDE_CALLS / counts["Together"]
    is_long = counts.get("K", 0) >= 2048
    splits = is_long and counts["M"] <= 128 and counts["Batch"] * counts["N"] <= 1024
    # A kernel writes the addresses of a batch first.
    addresses = _LAUNCH if name == "matmul_batch" else 0
    return addresses + (_SPLIT_MATMUL_CALL if splits else _MATMUL_CALL)


def _matmul(name: str, element: str, counts: Counts) -> float:
    rate = _MATMUL_RATES.get(element, _WIDE_MATMUL_RATE)
    if name == "convolution":
        rate *= _CONVOLUTION_SHARE
    if "Groups" in counts:
        rate *= _GROUPED_ROWS_SHARE if counts["GroupsRows"] else _GROUPED_TERMS_SHARE
    return _matmul_call(name, counts) + max(
        counts["Flops"] / rate, counts["Bytes"] / _BYTES_PER_SECOND
    )


def _skinny(counts: Counts) -> float:
    # A grouped matmul has no "M". Most of its groups that have rows have only one.
    share = _SKINNY_SHARE - _SKINNY_SHARE_PER_TOKEN * (counts.get("M", 1) - 1)
    return _SKINNY_LAUNCH + counts["Bytes"] / (share * _BYTES_PER_SECOND)


def _decodes(name: str, counts: Counts) -> bool:
    return name == "attention" and counts.get("Queries") == 1


def _attention(name: str, element: str, counts: Counts) -> float:
    forward, backward = _ATTENTION_RATES[bool(counts["Causal"]), bool(counts["Masked"])]
    rate = backward if name == "attention_backward" else forward
    rate *= _MATMUL_RATES.get(element, _WIDE_MATMUL_RATE) / _MATMUL_RATES["bf16"]
    fixed = _DECODE_LAUNCH if _decodes(name, counts) else _ATTENTION_CALL
    return fixed + max(counts["Flops"] / rate, counts["Bytes"] / _BYTES_PER_SECOND)


def _kernel(name: str, element: str, counts: Counts) -> float:
    is_strided = name.startswith("transpose") and "Tile" not in counts
    bandwidth = _BYTES_PER_SECOND * (_TRANSPOSE_SHARE if is_strided else _KERNEL_SHARE)
    rate = _OPS_PER_SECOND
    if "Threads" in counts:
        # Few threads, or narrow loads, keep too little in flight to hide the memory's latency.
        bits = element.lstrip("bfi")
        load = counts["Lanes"] * (max(int(bits) // 8, 1) if bits.isdecimal() else 8)
        load *= counts.get("Loads", 1)
        in_flight = min(counts["Threads"] * max(load, _WIDEST_LOAD), _RESIDENT_THREADS * load)
        rate = min(rate, counts["Threads"] * _THREAD_OPS_PER_SECOND)
        bandwidth = min(bandwidth, in_flight / _LOAD_LATENCY)
    # CUB clears its counters and launches a kernel for each pass, after three launches to count.
    fixed = _LAUNCH * (3 + 2 * counts["Passes"] if "Passes" in counts else 1)
    return fixed + max(counts.get("Ops", 0) / rate, counts["Bytes"] / bandwidth)


def _collective(name: str, counts: Counts) -> float:
    """In a ring, a rank sends (n - 1) / n of the buffer. An all-reduce does so twice."""
    ranks = counts["Ranks"]
    share = 1 if name == "permute" else (ranks - 1) / ranks * (2 if name == "all_reduce" else 1)
    return _COLLECTIVE_CALL + share * counts["Buffer"] / _LINK_BYTES_PER_SECOND


def _counts(remark: Mapping[str, str]) -> Counts:
    return {key: int(value) for key, value in remark.items() if value.isdecimal()}


def _is_our_kernel(remark: Mapping[str, str]) -> bool:
    return "Threads" in remark or _decodes(remark["Name"], _counts(remark))


def launch_seconds(remark: Mapping[str, str], previous: Mapping[str, str] | None = None) -> float:
    """Returns the estimate for the launch that a `dtensor-launch` remark describes.

    `previous` describes the launch before it in the same program, if there is one.
    """
    name, element, counts = remark["Name"], remark.get("Element", ""), _counts(remark)
    # Other kernels start early too, but what that saves them has not been timed.
    saved = _OVERLAP if previous and _is_our_kernel(previous) and _is_our_kernel(remark) else 0
    match remark["Kind"]:
        case "matmul" if "Threads" in counts:
            return _skinny(counts) - saved
        case "matmul":
            return _matmul(name, element, counts)
        case "attention":
            return _attention(name, element, counts) - saved
        case "collective" if "Ranks" in counts:
            return _collective(name, counts)
        case _:
            return _kernel(name, element, counts)
