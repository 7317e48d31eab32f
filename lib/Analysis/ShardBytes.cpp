//===- ShardBytes.cpp - The sizes of arguments and results ----------------===//

#include "dtensor/Analysis/ShardBytes.h"

#include "dtensor/Support/ElementBytes.h"

using namespace mlir;
using namespace mlir::dtensor;

RankedTensorType dtensor::getTypicalGlobalType(DictionaryAttr attrs,
                                               Sizes &sizes) {
  auto global = attrs ? attrs.getAs<TypeAttr>(attr_names::global) : nullptr;
  if (!global)
    return {};
  auto placed = cast<RankedTensorType>(global.getValue());
  auto shape = attrs.getAs<AffineMapAttr>(attr_names::shape);
  if (placed.hasStaticShape() || !shape)
    return placed.hasStaticShape() ? placed : nullptr;
  return placed.clone(
      llvm::map_to_vector(shape.getValue().getResults(), [&](AffineExpr size) {
        return std::max<int64_t>(sizes.evaluate(size, Sizes::Sample::Typical),
                                 0);
      }));
}

double dtensor::getShardBytes(DictionaryAttr attrs, Sizes &sizes) {
  return getShardBytes(getTypicalGlobalType(attrs, sizes));
}

double dtensor::getShardBytes(RankedTensorType globalType) {
  if (!globalType || !globalType.getElementType().isIntOrIndexOrFloat())
    return 0;
  auto bytes =
      static_cast<double>(getElementBytes(globalType.getElementType()));
  for (int64_t extent :
       getLayout(globalType)
           .maxShardShape(globalType.getShape(),
                          getLayoutAttr(globalType).getMesh().getShape()))
    bytes *= static_cast<double>(extent);
  return bytes;
}
