"""Convolutions and their derivatives, as the three kinds of `compute.convolution`."""

from collections.abc import Sequence

from .._core.layouts import Shape
from .._ir.builder import Builder
from .._ir.graph import TensorType, Value
from .._ir.types import compute_type
from .matmuls import add_bias
from .registry import Context, Unsupported, aten, lowers
from .views import pad
from .windows import slides_of


class _Convolution:
    """Computes any one of an image, a weight and an output from the other two.

    That covers the convolution, its transpose and all their gradients. Results have the compute
    type.
    """

    def __init__(
        self, b: Builder, shapes: Sequence[Shape], groups: int, *steps: Sequence[int]
    ) -> None:
        self.b, (self.image, self.weight, self.output), self.groups = b, shapes, groups
        if self.image[1] == 0:  # PyTorch gives the output no channels either.
            raise Unsupported
        window = [int(size) for size in self.weight[2:]]
        self.weight = (*self.weight[:2], *window)
        slides = slides_of(self.output, len(window), window, *steps)
        _, strides, paddings, dilations, _ = zip(*slides, strict=True)
        self.steps = " ".join(
            f"{name} {[int(each) for each in values]}"
            for name, values in (
                ("strides", strides),
                ("padding", paddings),
                ("dilations", dilations),
            )
        )
        # The output padding of a transposed convolution can make room for more stops than it has.
        self.stops = [
            max(s.stops, (size + 2 * s.padding - (s.size - 1) * s.dilation - 1) // s.stride + 1)
            if s.dilation > s.stride
            else s.stops
            for s, size in zip(slides, self.image[2:], strict=True)
        ]

    def _grouped(self, shape: Shape, dim: int) -> Shape:
        return (*shape[:dim], self.groups, shape[dim] // self.groups, *shape[dim + 1 :])

    def _operand(self, x: Value, dim: int) -> Value:
        return self.b.reshape(x, self._grouped(x.shape, dim))

    def _with_stops(self, output: Value, stops: Sequence[int]) -> Value:
        for dim, count in enumerate(stops, 2):
            output = pad(self.b, output, dim, 0, count - output.shape[dim], 0)
        return output

    def _compute(self, kind: str, operands: Sequence[Value], shape: Shape, dim: int) -> Value:
        """`dim` is the dimension of the result's `shape` that the groups divide."""
        dtype = compute_type(operands[0].dtype)
        if not dtype.is_floating_point:
            raise Unsupported
        if 0 in shape or any(each.is_empty for each in operands):
            return self.b.full(shape, 0, dtype)
        result = TensorType(self._grouped(shape, dim), dtype)
        (sums,) = self.b.compute(f"convolution {kind} {self.steps}", operands, [result])
        return self.b.reshape(sums, shape)

    def output_of(self, image: Value, weight: Value) -> Value:
        operands = self._operand(image, 1), self._operand(weight, 0)
        output = self._compute("", operands, (*self.output[:2], *self.stops), 1)
        return self._with_stops(output, self.output[2:])

    def weight_of(self, image: Value, output: Value) -> Value:
        operands = self._operand(image, 1), self._operand(self._with_stops(output, self.stops), 1)
        return self._compute("for_weight", operands, self.weight, 0)

    def image_of(self, output: Value, weight: Value) -> Value:
        operands = self._operand(weight, 0), self._operand(self._with_stops(output, self.stops), 1)
        return self._compute("for_image", operands, self.image, 1)


@lowers(aten.convolution)
def convolution(
    b: Context,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Value:
    image, output = (b.shape, x.shape) if transposed else (x.shape, b.shape)
    shapes = image, weight.shape, output
    relation = _Convolution(b, shapes, groups, stride, padding, dilation)
    sums = (relation.image_of if transposed else relation.output_of)(x, weight)
    return add_bias(b, sums, bias and b.reshape(bias, bias.shape + (1,) * (x.rank - 2)))


@lowers(aten.convolution_backward)
def convolution_backward(
    b: Context,
    gradient: Value,
    x: Value,
    weight: Value,
    bias_shape: Sequence[int] | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    wanted: Sequence[bool],
) -> list[Value]:
    image, output = (gradient, x) if transposed else (x, gradient)
    shapes = image.shape, weight.shape, output.shape
    relation = _Convolution(b, shapes, groups, stride, padding, dilation)
    gradients = []
    if wanted[0]:
        gradients.append(
            (relation.output_of if transposed else relation.image_of)(gradient, weight)
        )
    if wanted[1]:
        gradients.append(relation.weight_of(image, output))
    if wanted[2]:
        gradients.append(b.reduce(gradient, [0, *range(2, x.rank)], "sum"))
    return [b.round(each, b.dtype) for each in gradients]
