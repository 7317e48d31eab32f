//===- ShardingRule.h - How an op may be split ------------------*- C++ -*-===//
//
// A rule names an op's factors, the sizes that its tensors share, and says
// which factors make up each dimension:
//
//   matmul         [m, k], [k, n] -> [m, n]   k is combined by sum
//   collapse_shape [a, b]         -> [a b]
//
// Splitting a factor splits each dimension that has it. A result that lacks it
// becomes partial.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_DIALECT_DTENSOR_IR_SHARDINGRULE_H
#define DTENSOR_DIALECT_DTENSOR_IR_SHARDINGRULE_H

#include "dtensor/Sharding/Layout.h"
#include "mlir/IR/OpDefinition.h"
#include "llvm/ADT/SmallBitVector.h"

#include <functional>

namespace mlir::dtensor {

struct ShardingRule {
  struct Factor {
    /// `ShapedType::kDynamic` for a `?`.
    int64_t size;
    bool canSplit;
  };
  /// For each dimension its factors, outermost first. None: it stays whole.
  using Dims = SmallVector<SmallVector<unsigned, 2>>;

  struct Operand {
    /// An operand of the op, or of an op in its body.
    OpOperand *use;
    Dims dims;
    /// The result that must have this operand's type.
    std::optional<unsigned> tiedResult = std::nullopt;
    /// False for a destination that is only written.
    bool isRead = true;
  };
  struct Result {
    Dims dims;
    /// How the ranks' terms combine if a factor that it lacks is split.
    std::optional<Reduction> combiner = std::nullopt;
  };

  unsigned addFactor(int64_t size, bool canSplit = true) {
    factors.push_back({size, canSplit});
    return factors.size() - 1;
  }
  /// A new factor for each dimension of `shape`.
  Dims addFactors(ArrayRef<int64_t> shape) {
    Dims dims;
    for (int64_t size : shape)
      dims.push_back({addFactor(size)});
    return dims;
  }

  SmallVector<Factor> factors;
  /// Every tensor that the op or its body takes from outside.
  SmallVector<Operand> operands;
  SmallVector<Result> results;
  /// Whether running the op on the terms of these of `operands`, and reducing
  /// its results, equals reducing those operands first. Null means never.
  std::function<bool(Reduction, const llvm::SmallBitVector &)> isLinear;
  /// Whether the op can give its first result in this layout, which the factors
  /// allow. Null means always. It must accept a layout that splits nothing.
  std::function<bool(const Layout &)> canGive;
};

} // namespace mlir::dtensor

#include "dtensor/Dialect/DTensor/IR/ShardingRule.h.inc"

#endif // DTENSOR_DIALECT_DTENSOR_IR_SHARDINGRULE_H
