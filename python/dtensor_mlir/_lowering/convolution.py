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
        # The output padding of a transposed convolution can make room for more stops than it has.
        # Along such a dimension, the op sees only the span of the padded image that they cover.
        self.trimmed = {
            dim: s
            for dim, s in enumerate(slides, 2)
            if s.dilation > s.stride and self.image[dim] + 2 * s.padding >= s.span + s.stride
        }
        _, strides, _, dilations, _ = zip(*slides, strict=True)
        paddings = [0 if dim in self.trimmed else s.padding for dim, s in enumerate(slides, 2)]
        self.steps = " ".join(
            f"{name} {[int(each) for each in values]}"
            for name, values in (
                ("strides", strides),
                ("padding", paddings),
                ("dilations", dilations),
            )
        )

    def _grouped(self, shape: Shape, dim: int) -> Shape:
        return (*shape[:dim], self.groups, shape[dim] // self.groups, *shape[dim + 1 :])

    def _operand(self, x: Value, dim: int) -> Value:
        return self.b.reshape(x, self._grouped(x.shape, dim))

    def _trim(self, image: Value) -> Value:
        for dim, s in self.trimmed.items():
            image = pad(self.b, image, dim, s.padding, 0, 0)
            image = pad(self.b, image, dim, 0, s.span - image.shape[dim], 0)
        return image

    def _untrim(self, image: Value) -> Value:
        for dim, s in self.trimmed.items():
            image = pad(self.b, image, dim, 0, s.padding + self.image[dim] - s.span, 0)
            image = pad(self.b, image, dim, -s.padding, 0, 0)
        return image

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
        operands = self._operand(self._trim(image), 1), self._operand(weight, 0)
        return self._compute("", operands, self.output, 1)

    def weight_of(self, image: Value, output: Value) -> Value:
        operands = self._operand(self._trim(image), 1), self._operand(output, 1)
        return self._compute("for_weight", operands, self.weight, 0)

    def image_of(self, output: Value, weight: Value) -> Value:
        operands = self._operand(weight, 0), self._operand(output, 1)
        shape = tuple(
            self.trimmed[dim].span if dim in self.trimmed else size
            for dim, size in enumerate(self.image)
        )
        return self._untrim(self._compute("for_image", operands, shape, 1))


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
