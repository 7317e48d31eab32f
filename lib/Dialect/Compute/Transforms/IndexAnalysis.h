//===- IndexAnalysis.h - Elements as formulas of their indices --*- C++ -*-===//
//
// Follows an element of a tensor back through the ops that compute it, and
// expresses it in terms of its indices. For `arange(8) <= arange(4)[:, None] +
// n` the element at [i, j] is true where `i - j + n >= 0`.
//
// An element that the analysis cannot follow further becomes a variable, which
// generated code can load. 64-bit arithmetic is assumed not to overflow.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_DIALECT_COMPUTE_TRANSFORMS_INDEXANALYSIS_H
#define DTENSOR_LIB_DIALECT_COMPUTE_TRANSFORMS_INDEXANALYSIS_H

#include "dtensor/Analysis/Shapes.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"

#include <map>

namespace mlir::dtensor {

/// `base`, an expression of the function's symbolic sizes, plus a multiple of
/// each of some variables.
struct LinearExpr {
  LinearExpr operator+(const LinearExpr &other) const;
  LinearExpr operator-(const LinearExpr &other) const {
    return *this + other * -1;
  }
  LinearExpr operator+(int64_t number) const { return {base + number, terms}; }
  LinearExpr operator*(int64_t factor) const;
  int64_t getCoefficient(unsigned variable) const;

  AffineExpr base;
  /// Maps a variable's number to its coefficient, which is never 0.
  std::map<unsigned, int64_t> terms = {};
};

using Indices = SmallVector<LinearExpr, 0>;

/// A conjunction: it holds where all of these expressions are non-negative.
using Condition = SmallVector<LinearExpr, 0>;

/// A variable of a LinearExpr: either a position in [0, `size`), or the element
/// of `tensor` at `indices`. The variables in `indices` are all positions. An
/// element has a `size` too if it is known to lie in such a range, as an `i1`
/// and the indices of a top-k do.
struct IndexVariable {
  AffineExpr size;
  Value tensor;
  Indices indices;
  /// The variable is the element divided by `divisor`, and then reduced modulo
  /// `modulus` unless that is 0.
  int64_t divisor = 1, modulus = 0;
};

/// What is known about a scalar. Any part may be missing.
struct ScalarFacts {
  struct Case {
    TypedAttr value;
    /// Holds if and only if the scalar has this value. Nullopt if unknown.
    std::optional<Condition> condition;
  };

  /// The signed value of an integer that is wider than `i1`.
  std::optional<LinearExpr> number;
  /// All the values that the scalar can have, if there are only one or two.
  SmallVector<Case, 0> cases;
  /// If not empty, the scalar is the maximum of these, as `abs(x)` is of `x`
  /// and `-x`.
  Indices maximumOf = {};
};

class IndexAnalysis {
public:
  explicit IndexAnalysis(Shapes &shapes) : shapes(shapes) {}

  /// A new variable in [0, `size`), or 0 if that is the only value.
  LinearExpr addPosition(AffineExpr size);
  const IndexVariable &getVariable(unsigned number) const {
    return variables[number];
  }
  /// The variable that `expr` consists of, or null if it is anything more.
  const IndexVariable *getOnlyVariable(const LinearExpr &expr);
  ScalarFacts analyzeElement(Value tensor, Indices indices);
  /// A new position for each dimension of `tensor`.
  Indices addPositions(Value tensor);
  /// A size such that all elements of `tensor` lie in [0, size), or null.
  AffineExpr findRange(Value tensor);

  /// These are conservative: they return false or nullopt if they cannot tell.
  bool isNonNegative(const LinearExpr &expr);
  std::optional<int64_t> getConstant(const LinearExpr &expr);

  bool areEqual(const LinearExpr &lhs, const LinearExpr &rhs) {
    return getConstant(lhs - rhs) == 0;
  }

  /// In the bodies analyzed so far, removes each `cf.assert` that cannot fail
  /// and each `arith.select` that always chooses the same.
  void removeNeedlessChecks();

private:
  using Scalars = DenseMap<Value, ScalarFacts>;

  LinearExpr constant(int64_t value) { return {shapes.constant(value)}; }
  LinearExpr addVariable(const IndexVariable &variable);
  std::optional<LinearExpr> lift(OpFoldResult index);
  bool fits(const LinearExpr &number, Type type);

  ScalarFacts describeConstant(TypedAttr value);
  ScalarFacts describeCases(SmallVector<ScalarFacts::Case, 0> cases);

  ScalarFacts analyzeResult(OpResult result, const Indices &indices);
  ScalarFacts analyzeReshape(Operation *reshape, const Indices &indices);
  ScalarFacts analyzeSlice(tensor::ExtractSliceOp slice,
                           const Indices &indices);
  ScalarFacts analyzeInsertion(tensor::InsertSliceOp insert,
                               const Indices &indices);
  ScalarFacts analyzeConcat(ValueRange parts, unsigned dim, Indices indices);
  ScalarFacts analyzeChoice(const Condition &condition,
                            const ScalarFacts &inside,
                            const ScalarFacts &outside);

  /// The facts about each scalar in the body of `op`, in the iteration `loops`.
  Scalars analyzeBody(linalg::LinalgOp op, const Indices &loops);
  ScalarFacts lookUp(Value scalar, const Scalars &scalars);
  ScalarFacts analyzeScalarOp(Operation *op, ArrayRef<ScalarFacts> operands);
  ScalarFacts tabulate(Operation *op, ArrayRef<ScalarFacts> operands);
  ScalarFacts compare(arith::CmpIOp op, const ScalarFacts &lhs,
                      const LinearExpr &rhs);
  std::optional<LinearExpr> calculate(Operation *op, const Indices &operands);
  std::optional<LinearExpr> divide(const LinearExpr &lhs, const LinearExpr &rhs,
                                   bool wantsRemainder);
  AffineExpr deriveRange(Value tensor);

  Shapes &shapes;
  SmallVector<IndexVariable, 0> variables;
  DenseMap<Value, SmallVector<std::pair<Indices, ScalarFacts>, 0>> known;
  SetVector<Operation *> analyzedBodies;
  /// The depth of the current recursion, and how many elements it has visited.
  unsigned depth = 0, steps = 0;
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_DIALECT_COMPUTE_TRANSFORMS_INDEXANALYSIS_H
