"""PyTorch's fused attention kernels behind one interface, each with its demands met."""

import math
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

aten: Any = torch.ops.aten

# The kernels load 16 bytes at a time, which is at most this many elements.
_ALIGNMENT = 8
# The efficient kernel keeps a log-sum-exp for whole blocks of this many queries.
_QUERY_BLOCK = 32
# Some chips have no flash backward for wider heads.
_MAX_FLASH_WIDTH = 192


class Problem(NamedTuple):
    """The operands of `compute.attention`, none of them empty. The mask may broadcast."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    is_causal: bool
    scale: float


class Kernel(Protocol):
    """Results may be padded at the end of their last dimension."""

    def forward(self) -> tuple[Tensor, Tensor]: ...

    def backward(self, output: Tensor, lse: Tensor, gradient: Tensor) -> tuple[Tensor, ...]: ...


def _rounded(size: int, multiple: int = _ALIGNMENT) -> int:
    return -(-size // multiple) * multiple


def _aligned(x: Tensor, width: int) -> Tensor:
    """`x` with rows of `width` elements at aligned addresses. Copies only if it has to."""
    strays = x.data_ptr() % 16 or any(stride % _ALIGNMENT for stride in x.stride()[:-1])
    if x.shape[-1] == width and x.stride(-1) == 1 and not strays:
        return x
    padded = x.new_zeros(*x.shape[:-1], width)
    padded[..., : x.shape[-1]] = x
    return padded


def _bias(problem: Problem) -> Tensor | None:
    """The mask as terms to add, with aligned rows and the shape of the scores."""
    q, mask, keys = problem.q, problem.mask, problem.k.shape[2]
    if mask is None:
        return None
    if mask.dtype == torch.bool:
        mask = q.new_full((), -math.inf).masked_fill(mask, 0)
    rows = _aligned(mask.to(q.dtype).expand(-1, -1, -1, keys), _rounded(keys))
    return rows[..., :keys].expand(*q.shape[:3], keys)


class Flash:
    """FlashAttention: halves, with no mask and one width."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.width = problem, _rounded(problem.q.shape[-1])
        self.qkv = [_aligned(x, self.width) for x in problem[:3]]

    @staticmethod
    def takes(problem: Problem) -> bool:
        q, k, v, mask, is_causal, _ = problem
        call = torch.backends.cuda.SDPAParams(q, k, v, None, 0.0, is_causal, True)
        return (
            mask is None
            and q.shape[-1] == v.shape[-1] <= _MAX_FLASH_WIDTH
            # Its causal mask starts from the last key, and ours from the first.
            and (not is_causal or q.shape[2] == k.shape[2])
            and torch.backends.cuda.can_use_flash_attention(call)
        )

    def forward(self) -> tuple[Tensor, Tensor]:
        output, lse, *_ = aten._scaled_dot_product_flash_attention(
            *self.qkv, 0.0, self.problem.is_causal, scale=self.problem.scale
        )
        return output, lse

    def backward(self, output: Tensor, lse: Tensor, gradient: Tensor) -> tuple[Tensor, ...]:
        q, k, _, _, is_causal, scale = self.problem
        # Without dropout, the state of the generator is never read.
        seed, offset = (q.new_empty(shape, dtype=torch.uint64) for shape in ((2,), ()))
        return tuple(
            aten._scaled_dot_product_flash_attention_backward(
                *(_aligned(gradient, self.width), *self.qkv),
                *(_aligned(output, self.width), lse.contiguous()),
                *(None, None, q.shape[2], k.shape[2], 0.0, is_causal, seed, offset),
                scale=scale,
            )
        )


class Efficient:
    """The memory-efficient kernel, which takes all that FlashAttention does not."""

    def __init__(self, problem: Problem) -> None:
        q, k, v = (_aligned(x, self._width(problem, x)) for x in problem[:3])
        self.problem, self.group = problem, q.shape[1] // k.shape[1]
        if self.group > 1:
            k, v = (x.repeat_interleave(self.group, 1) for x in (k, v))
        self.q, self.k, self.v, self.bias = q, k, v, _bias(problem)

    def _width(self, problem: Problem, x: Tensor) -> int:
        return _rounded(max(x.shape[-1], 1))

    def forward(self) -> tuple[Tensor, Tensor]:
        output, lse, *_ = aten._scaled_dot_product_efficient_attention(
            *(self.q, self.k, self.v, self.bias, True, 0.0, self.problem.is_causal),
            scale=self.problem.scale,
        )
        return output, lse

    def backward(self, output: Tensor, lse: Tensor, gradient: Tensor) -> tuple[Tensor, ...]:
        # It ignores the output's strides, and takes each query's heads to be side by side.
        output, gradient = (
            _aligned(x.transpose(1, 2).contiguous(), self.v.shape[-1]).transpose(1, 2)
            for x in (output, gradient)
        )
        dq, *shared = self._gradients(output, lse, gradient)
        if self.group > 1:
            shared = [x.unflatten(1, (-1, self.group)).sum(2, dtype=torch.float32) for x in shared]
        return dq, *shared

    def _gradients(self, output: Tensor, lse: Tensor, gradient: Tensor) -> list[Tensor]:
        queries = lse.shape[-1]
        lse = F.pad(lse, (0, _rounded(queries, _QUERY_BLOCK) - queries), value=math.inf)
        unread = lse.new_empty((), dtype=torch.int64)
        dq, dk, dv, _ = aten._scaled_dot_product_efficient_attention_backward(
            *(gradient, self.q, self.k, self.v, self.bias, output, lse, unread, unread, 0.0),
            *([True, True, True, False], self.problem.is_causal),
            scale=self.problem.scale,
        )
        return [dq, dk, dv]


class CpuFlash(Efficient):
    """For a device whose memory is the host's, as the test double's is. It needs one width."""

    def _width(self, problem: Problem, x: Tensor) -> int:
        return _rounded(max(problem.q.shape[-1], problem.v.shape[-1]))

    def forward(self) -> tuple[Tensor, Tensor]:
        output, lse = aten._scaled_dot_product_flash_attention_for_cpu(
            *(self.q, self.k, self.v, 0.0, self.problem.is_causal),
            attn_mask=self.bias,
            scale=self.problem.scale,
        )
        return output, lse

    def _gradients(self, output: Tensor, lse: Tensor, gradient: Tensor) -> list[Tensor]:
        return list(
            aten._scaled_dot_product_flash_attention_for_cpu_backward(
                *(gradient, self.q, self.k, self.v, output, lse, 0.0, self.problem.is_causal),
                attn_mask=self.bias,
                scale=self.problem.scale,
            )
        )


def choose(problem: Problem) -> Kernel:
    if problem.q.is_cpu:
        return CpuFlash(problem)
    return Flash(problem) if Flash.takes(problem) else Efficient(problem)
