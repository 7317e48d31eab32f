//===- Grains.cpp - Where a dimension is best cut -------------------------===//

#include "Grains.h"

#include "Rules.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

#include <numeric>

using namespace mlir;
using namespace mlir::dtensor;

Grains::Grains(Block &body, Shapes &shapes) {
  for (Operation &op : body)
    spread(&op, shapes);
  for (Operation &op : llvm::reverse(body))
    spread(&op, shapes);
}

int64_t Grains::get(Value tensor, unsigned dim) const {
  int64_t size = cast<ShapedType>(tensor.getType()).getDimSize(dim);
  return size <= 0 ? 1 : std::gcd(size, grains.lookup_or({tensor, dim}, 1));
}

namespace {
/// A dimension that is cut along `factor`, in steps of `inner` elements.
struct Cut {
  Value tensor;
  unsigned dim;
  unsigned factor;
  int64_t inner;
};
} // namespace

static SmallVector<Cut> findCuts(Operation *op, Shapes &shapes) {
  SmallVector<Cut> cuts;
  if (isa<FromLocalOp, ToLocalOp, RedistributeOp, tensor::CastOp>(op)) {
    for (Value tensor : {op->getOperand(0), Value(op->getResult(0))})
      for (unsigned dim :
           llvm::seq(cast<ShapedType>(tensor.getType()).getRank()))
        cuts.push_back({tensor, dim, dim, 1});
    return cuts;
  }
  std::optional<ShardingRule> rule = getShardingRule(op, shapes);
  if (!rule)
    return cuts;
  forEachTensor(op, *rule, [&](Value tensor, const ShardingRule::Dims &dims) {
    for (auto [dim, factors] : llvm::enumerate(dims)) {
      int64_t inner = cast<ShapedType>(tensor.getType()).getDimSize(dim);
      if (inner <= 0)
        continue;
      for (unsigned factor : factors) {
        auto [size, canSplit] = rule->factors[factor];
        if (size <= 0)
          break;
        inner /= size;
        if (canSplit && size > 1) {
          cuts.push_back({tensor, static_cast<unsigned>(dim), factor, inner});
          break;
        }
      }
    }
  });
  return cuts;
}

/// Makes the dimensions that are cut along one factor of `op` agree.
void Grains::spread(Operation *op, Shapes &shapes) {
  SmallVector<Cut> cuts = findCuts(op, shapes);
  llvm::SmallDenseMap<unsigned, int64_t, 8> ofFactor;
  for (auto [tensor, dim, factor, inner] : cuts) {
    int64_t grain = get(tensor, dim);
    ofFactor[factor] =
        std::lcm(ofFactor.lookup_or(factor, 1), grain / std::gcd(grain, inner));
  }
  for (auto [tensor, dim, factor, inner] : cuts)
    if (int64_t grain = ofFactor[factor] * inner; grain > 1)
      grains[{tensor, dim}] = std::lcm(get(tensor, dim), grain);
}
