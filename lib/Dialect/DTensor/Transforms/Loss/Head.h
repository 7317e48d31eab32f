//===- Head.h - A model's head and the loss that follows it -----*- C++ -*-===//
//
// The head is the matmul that turns each token into logits, one for each word
// of the vocabulary. A tensor with that many elements is "wide". This analysis
// finds the ops that read or write wide tensors, forward and backward, and
// checks that each treats the tokens independently or only sums over them:
//
//   logits = h W^T             wide
//   top = max(logits)          one value for each token
//   ...
//   dlogits = ...              wide
//   dh = dlogits W             one row for each token
//   dW = dlogits^T h           a sum over the tokens
//
// It works on global graphs and on per-rank functions alike.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_LOSS_HEAD_H
#define DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_LOSS_HEAD_H

#include "dtensor/Analysis/Shapes.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"

namespace mlir::dtensor {

/// On a head's matmul: into how many chunks to divide its tokens.
inline constexpr StringLiteral chunksAttrName = "chunks";
/// Each chunk adds launches, and on a GPU a rounding of the weight's gradient.
inline constexpr int64_t mostChunks = 16;

/// Whether `op` is a matmul whose result has dimensions for tokens and words.
bool couldBeHead(linalg::GenericOp op);

/// How a tensor holds one value or one row for each token. All its dimensions
/// but `column` together count the tokens, in row-major order.
struct TokenRows {
  std::optional<unsigned> column;
  /// Whether `column` runs over the vocabulary.
  bool isWide = false;
  /// If the tensor has only some of the head's tokens, as `logits[:, :-1]`
  /// does, a slice op of a wide tensor that selects those.
  OffsetSizeAndStrideOpInterface window;
};

class Head {
public:
  /// Returns nothing if a wide tensor has a use that needs all tokens at once.
  /// Being returned does not count as such a use; see `returned`.
  static std::optional<Head> find(linalg::GenericOp matmul, Shapes &shapes);

  /// Adds `op`, given an operand or a result that is already in `rows`.
  LogicalResult add(Operation *op);
  bool isWide(Value value) const { return rows.lookup(value).isWide; }
  /// The tensor that the window `slice` is a part of.
  static Value getWhole(OffsetSizeAndStrideOpInterface slice);

  /// Each op after the first shares a tensor with an earlier one.
  SetVector<Operation *> ops;
  DenseMap<Value, TokenRows> rows;
  /// For each linalg op, the loops that run over the tokens.
  DenseMap<Operation *, SmallVector<unsigned>> tokenLoops;
  /// The wide results of the function, which may come through a `to_local`.
  SmallVector<OpOperand *> returned;

private:
  using Found = SmallVector<std::pair<Value, TokenRows>>;

  explicit Head(Shapes &shapes) : shapes(&shapes) {}
  FailureOr<Found> followLoops(linalg::LinalgOp op);
  FailureOr<Found> followSlice(OffsetSizeAndStrideOpInterface slice);
  FailureOr<Found> followView(Operation *op);
  bool agree(const TokenRows &lhs, const TokenRows &rhs);

  Shapes *shapes;
};

/// The only user of `value`, if all that it does is round each element.
linalg::GenericOp getOnlyRounding(Value value);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_LOSS_HEAD_H
