//===- StoreBuilder.cpp - The code for a plan's stores --------------------===//

#include "GPU/Skinny/StoreBuilder.h"

#include "Codegen/RowKernels.h"
#include "dtensor/Support/ElementBytes.h"

using namespace mlir;
using namespace mlir::dtensor;
using Element = SkinnyPlan::Element;
using Store = SkinnyPlan::Store;

SmallVector<Size> dtensor::getSizes(const Store &store,
                                    const HostValues &values) {
  SmallVector<Size, 4> sizes(values.getView(store.domain).sizes);
  for (auto [size, known] : llvm::zip_equal(sizes, store.sizes))
    if (ShapedType::isStatic(known))
      size = known;
  return sizes;
}

SizeSum dtensor::countBytes(const SkinnyPlan &plan, const HostValues &values) {
  // Many blocks may read an input, but only the first from memory.
  SetVector<Value> inputs;
  for (const Element &each : plan.elements)
    if (each.kind == Element::Kind::Load ||
        each.kind == Element::Kind::Gathered)
      inputs.insert(each.tensor);
  SizeSum bytes;
  for (Value input : inputs) {
    const View &view = values.getView(input);
    bytes.push_back(view.getNumElements() * getElementBytes(view.element));
  }
  auto addStores = [&](ArrayRef<Store> stores) {
    for (const Store &store : stores)
      bytes.push_back(llvm::accumulate(
          getSizes(store, values),
          Size(getElementBytes(values.getView(store.result).element)),
          std::multiplies<>()));
  };
  addStores(plan.plainStores);
  for (const SkinnyPlan::Part &part : plan.parts) {
    addStores(part.stores);
    addStores(part.headStores);
    addStores(part.columnStores);
  }
  return bytes;
}

/// Of the updates that a scatter makes to one element, the last wins. Each has
/// a thread of its own here, so the others must hold back.
Value StoreBuilder::isLastUpdate(const Store &store,
                                 const ElementBuilder &elements, Value target) {
  const Values &point = elements.getPoint();
  size_t dim = store.result.getDefiningOp<compute::ScatterOp>().getDim();
  Value one = builder.i64(1);
  return builder.loop(
      builder.add(point[dim], one),
      builder.i64(getSizes(store, context.getHostValues())[dim]), one,
      builder.integer(builder.getI1Type(), 1),
      [&](Value later, ValueRange state) {
        Values other = point;
        other[dim] = later;
        Value isSame =
            builder.equal(elements.atPoint(other).build(store.target), target);
        return Values{builder.both(state[0], builder.negate(isSame))};
      })[0];
}

StoreBuilder::Pending StoreBuilder::prepare(const Store &store,
                                            ElementBuilder elements) {
  const View &view = context.getHostValues().getView(store.result);
  const Values &point = elements.getPoint();
  Values indices;
  for (auto [index, offset] : llvm::zip_equal(point, store.offsets))
    indices.push_back(builder.add(index, builder.i64(offset)));
  Value mask;
  if (auto scatter = store.result.getDefiningOp<compute::ScatterOp>()) {
    Value target = indices[scatter.getDim()] = elements.build(store.target);
    Value isValid = checkTarget(builder, context, scatter, target,
                                builder.i64(view.sizes[scatter.getDim()]));
    mask = scatter.getUnique()
               ? isValid
               : builder.both(isValid, isLastUpdate(store, elements, target));
  }
  return {elements.build(store.value),
          getElementAddress(builder, view, indices), mask, view.element};
}

void StoreBuilder::commit(const Pending &pending) {
  builder.store(pending.value, pending.address, pending.element, pending.mask);
}
