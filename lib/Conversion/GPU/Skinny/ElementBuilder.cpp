//===- ElementBuilder.cpp - The code for a plan's elements ----------------===//

#include "GPU/Skinny/ElementBuilder.h"

#include "mlir/Dialect/Tensor/IR/Tensor.h"

using namespace mlir;
using namespace mlir::dtensor;

Axis::Axis(const Dims &dims, ArrayRef<Size> sizes) : dims(dims) {
  for (unsigned dim : dims)
    extents.push_back(sizes[dim]);
}

Size Axis::getCount() const {
  return llvm::accumulate(extents, Size(1), std::multiplies<>());
}

Values Axis::place(DeviceBuilder &builder, Values point, Value number) const {
  SmallVector<Loop> loops;
  for (auto [dim, extent] : llvm::zip_equal(dims, extents)) {
    loops.push_back({extent, SmallVector<Size, 4>(point.size())});
    loops.back().strides[dim] = 1;
    point[dim] = builder.i64(0);
  }
  return builder.locate(loops, point, number);
}

Value Axis::getNumber(CodeBuilder &builder, ValueRange point) const {
  Value number = builder.i64(0);
  for (auto [dim, extent] : llvm::zip_equal(dims, extents))
    number = builder.add(builder.mul(number, builder.i64(extent)), point[dim]);
  return number;
}

static Value evaluate(CodeBuilder &builder, AffineExpr index,
                      ValueRange point) {
  if (auto dim = dyn_cast<AffineDimExpr>(index))
    return point[dim.getPosition()];
  if (auto constant = dyn_cast<AffineConstantExpr>(index))
    return builder.i64(constant.getValue());
  auto binary = cast<AffineBinaryOpExpr>(index);
  Value a = evaluate(builder, binary.getLHS(), point);
  Value b = evaluate(builder, binary.getRHS(), point);
  switch (index.getKind()) {
  case AffineExprKind::Add:
    return builder.add(a, b);
  case AffineExprKind::Mul:
    return builder.mul(a, b);
  default:
    Value quotient = builder.createOrFold<arith::FloorDivSIOp>(a, b);
    return index.getKind() == AffineExprKind::Mod
               ? builder.sub(a, builder.mul(quotient, b))
               : quotient;
  }
}

Values dtensor::evaluateIndices(CodeBuilder &builder,
                                ArrayRef<AffineExpr> indices,
                                ValueRange point) {
  return llvm::map_to_vector<4>(indices, [&](AffineExpr index) {
    return evaluate(builder, index, point);
  });
}

Value dtensor::getElementAddress(CodeBuilder &builder, const View &view,
                                 ValueRange indices) {
  Value offset = builder.i64(0);
  for (auto [index, stride] : llvm::zip_equal(indices, view.strides))
    offset = builder.add(offset, builder.mul(index, builder.i64(stride)));
  return builder.address(view.pointer, view.element, offset);
}

std::optional<SmallVector<Size>>
dtensor::getMultiplesForVectors(const View &view, ArrayRef<AffineExpr> indices,
                                unsigned dim, int64_t count) {
  SmallVector<Size> multiples;
  int64_t numAlong = 0;
  for (auto [index, stride] : llvm::zip_equal(indices, view.strides)) {
    if (!index.isFunctionOfDim(dim)) {
      if (!index.isMultipleOf(count))
        multiples.push_back(stride);
      continue;
    }
    AffineExpr along = getAffineDimExpr(dim, index.getContext());
    AffineExpr rest = index.replace(along, along * 0);
    unsigned numDims = 0;
    index.walk([&](AffineExpr part) {
      if (auto each = dyn_cast<AffineDimExpr>(part))
        numDims = std::max(numDims, each.getPosition() + 1);
    });
    if (simplifyAffineExpr(index - rest - along, numDims, 0) != 0 ||
        !rest.isMultipleOf(count) || stride != 1)
      return std::nullopt;
    ++numAlong;
  }
  if (numAlong != 1 || llvm::any_of(multiples, [&](const Size &size) {
        return size.getConstant().value_or(0) % count != 0;
      }))
    return std::nullopt;
  return multiples;
}

static bool variesAlong(const SkinnyPlan::Element &element, const Dims &dims) {
  return llvm::any_of(dims,
                      [&](unsigned dim) { return element.dependsOn(dim); });
}

Value ElementBuilder::buildEach(const Element &element,
                                function_ref<Value(ValueRange)> body) {
  auto buildAt = [&](const Values &point) {
    return body(evaluateIndices(builder, element.indices, point));
  };
  if (!variesAlong(element, varying))
    return buildAt(points.front());
  return builder.pack(llvm::map_to_vector(points, buildAt));
}

bool ElementBuilder::loadsVectors(const Element &element) const {
  return !varying.empty() && builder.getLanes() == chunkLength &&
         getMultiplesForVectors(context.getHostValues().getView(element.tensor),
                                element.indices, varying.back(), chunkLength);
}

Value ElementBuilder::load(const Element &element) {
  const View &view = context.getHostValues().getView(element.tensor);
  auto loadAt = [&](ValueRange indices, int64_t lanes) {
    return builder.load(getElementAddress(builder, view, indices), view.element,
                        lanes);
  };
  if (loadsVectors(element))
    return loadAt(evaluateIndices(builder, element.indices, points.front()),
                  chunkLength);
  return buildEach(element,
                   [&](ValueRange indices) { return loadAt(indices, 1); });
}

/// Indices are clamped instead of guarded, so that no branch keeps several
/// gathers from being issued together.
Value ElementBuilder::gather(const Element &element, ValueRange indices) {
  bool isVector = variesAlong(element, varying);
  if (builder.getLanes() != chunkLength || (isVector && !loadsVectors(element)))
    return nullptr;
  const View &view = context.getHostValues().getView(element.tensor);
  Value exists = builder.integer(builder.getI1Type(), 1);
  Values clamped;
  for (auto [index, computed, size] :
       llvm::zip_equal(element.indices, indices, view.sizes)) {
    if (!isa<AffineSymbolExpr>(index)) {
      clamped.push_back(evaluate(builder, index, points.front()));
      continue;
    }
    if (isa<VectorType>(computed.getType()))
      return nullptr;
    Value frozen = LLVM::FreezeOp::create(builder, computed);
    Value isInside = builder.inRange(frozen, builder.i64(size));
    clamped.push_back(builder.select(isInside, frozen, builder.i64(0)));
    exists = builder.both(exists, isInside);
  }
  Value loaded = builder.load(getElementAddress(builder, view, clamped),
                              view.element, isVector ? chunkLength : 1);
  return builder.select(exists, loaded, builder.zero(loaded.getType()));
}

Value ElementBuilder::compute(const Element &element) {
  auto op = element.tensor.getDefiningOp<linalg::GenericOp>();
  BodyTranslator body(builder, context, std::ssize(points));
  for (auto [argument, input] :
       llvm::zip_equal(op.getRegionInputArgs(), element.inputs))
    if (input)
      body.bind(argument, build(input));
  Value value = getBodyValue(element);
  const Element *const *nextGather = element.gathers.begin();
  for (Operation *each : getOpsFor(value, op.getBody())) {
    Value result;
    if (auto index = dyn_cast<linalg::IndexOp>(each)) {
      Element loop;
      loop.indices = {element.indices[index.getDim()]};
      result = buildEach(loop, [](ValueRange loops) { return loops.front(); });
    } else if (auto extract = dyn_cast<tensor::ExtractOp>(each)) {
      result = gather(**nextGather++,
                      llvm::map_to_vector(extract.getIndices(), [&](Value at) {
                        return body.lookup(at);
                      }));
    }
    if (result)
      body.bind(each->getResult(0), result);
    else
      body.translate(each);
  }
  return body.lookup(value);
}

Value ElementBuilder::build(const Element *element) {
  Value value = built.lookup(element);
  if (value)
    return value;
  if (element->kind == Element::Kind::Load)
    value = load(*element);
  else if (element->kind == Element::Kind::Compute)
    value = compute(*element);
  else
    value = buildEach(
        *element, [&](ValueRange loops) { return lookup(*element, loops); });
  return built[element] = value;
}

void ElementBuilder::hoist(const Element *element, const Axis &axis) {
  SetVector<const Element *> found;
  found.insert(element);
  for (size_t done = 0; done < found.size(); ++done) {
    const Element *next = found[done];
    if (next && variesAlong(*next, axis.dims))
      found.insert_range(next->inputs);
    else if (next)
      build(next);
  }
}

ElementBuilder ElementBuilder::atChunk(const Axis &axis,
                                       const Chunk &chunk) const {
  ElementBuilder result = *this;
  result.varying = axis.dims;
  result.points.clear();
  for (Value index : chunk.indices)
    result.points.push_back(axis.place(builder, points.front(), index));
  return result;
}

ElementBuilder ElementBuilder::atIndex(const Axis &axis, Value number) const {
  ElementBuilder result = *this;
  result.points = {axis.place(builder, points.front(), number)};
  return result;
}
