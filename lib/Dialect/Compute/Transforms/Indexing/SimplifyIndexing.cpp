//===- SimplifyIndexing.cpp - Scatters through permutations ---------------===//
//
// A mixture of experts sorts the `k` choices of each token by expert:
//
//   p = argsort(experts)     rows = x[p / k]     ...     out[p] = results
//
// With `q` the inverse of `p`, the last step is `out = results[q]`. The
// gradient `dx[p / k] += drows` is `dx[t] = sum(drows[q[t * k + j]] for j)`.
// Unlike a scatter, a gather needs no order among its threads and no zeros to
// start from, and it can be fused into the op that uses it.
//
//===----------------------------------------------------------------------===//

#include "Indexing/Permutations.h"
#include "dtensor/Dialect/Compute/Transforms/Passes.h"
#include "mlir/Dialect/Arith/Utils/Utils.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlowOps.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/Matchers.h"
#include "mlir/IR/TypeUtilities.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_SIMPLIFYINDEXINGPASS
#include "dtensor/Dialect/Compute/Transforms/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;
using compute::ScatterOp;
using compute::TopKOp;

namespace {
/// What is known about a tensor that has no index twice in a row along `dim`.
struct DistinctRows {
  unsigned dim;
  /// Whether a row of n elements has each index below n.
  bool isPermutation;
  /// The inverse permutations, once they have been built.
  Value inverse = {};
};

/// A tensor whose elements are those of `source`, divided by `divisor`.
struct DerivedIndices {
  Value source;
  int64_t divisor;
  /// For each dimension of `source`, the tensor's dimension that indexes it.
  /// The tensor repeats along its other dimensions.
  SmallVector<unsigned> dims;
};

class Simplifier {
public:
  explicit Simplifier(func::FuncOp function)
      : function(function), shapes(function), analysis(shapes) {}

  void run();

private:
  std::optional<DerivedIndices> matchIndices(Value indices, unsigned dim);
  Value getInverse(Value permutation);
  bool isZero(Value tensor);
  /// Replaces `result`, which is known to be the inverse of `indices`.
  void reuseInverse(Value result, const DerivedIndices &indices);
  Value buildGather(ScatterOp op, const DerivedIndices &indices);
  Value buildSumOfGathers(ScatterOp op, const DerivedIndices &indices);
  void simplify(TopKOp op);
  void simplify(ScatterOp op);

  func::FuncOp function;
  Shapes shapes;
  IndexAnalysis analysis;
  DenseMap<Value, DistinctRows> distinct;
  SmallVector<Operation *> replaced;
};
} // namespace

/// Matches `indices` whose rows along `dim` come from whole rows of distinct
/// indices.
std::optional<DerivedIndices> Simplifier::matchIndices(Value indices,
                                                       unsigned dim) {
  Indices positions = analysis.addPositions(indices);
  ScalarFacts facts = analysis.analyzeElement(indices, positions);
  const IndexVariable *element =
      facts.number ? analysis.getOnlyVariable(*facts.number) : nullptr;
  if (!element || element->modulus != 0 || !distinct.contains(element->tensor))
    return std::nullopt;

  DerivedIndices derived = {element->tensor, element->divisor, {}};
  unsigned rowDim = distinct.at(derived.source).dim;
  for (auto [sourceDim, index] : llvm::enumerate(element->indices)) {
    AffineExpr size = shapes.getSize(derived.source, sourceDim);
    auto candidates = llvm::seq<unsigned>(positions.size());
    auto found = llvm::find_if(candidates, [&](unsigned each) {
      return (each == dim) == (sourceDim == rowDim) &&
             !llvm::is_contained(derived.dims, each) &&
             analysis.areEqual(index, positions[each]) &&
             shapes.areEqual(size, shapes.getSize(indices, each));
    });
    if (found == candidates.end())
      return std::nullopt;
    derived.dims.push_back(*found);
  }
  return derived;
}

Value Simplifier::getInverse(Value permutation) {
  DistinctRows rows = distinct.at(permutation);
  if (rows.inverse)
    return rows.inverse;
  ImplicitLocOpBuilder b(permutation.getLoc(), permutation.getContext());
  b.setInsertionPointAfterValue(permutation);
  Value inverse = buildInverse(b, permutation, rows.dim, shapes);
  distinct[permutation].inverse = inverse;
  distinct[inverse] = {rows.dim, /*isPermutation=*/true, permutation};
  return inverse;
}

bool Simplifier::isZero(Value tensor) {
  ScalarFacts facts =
      analysis.analyzeElement(tensor, analysis.addPositions(tensor));
  return facts.cases.size() == 1 &&
         (matchPattern(facts.cases[0].value, m_PosZeroFloat()) ||
          matchPattern(facts.cases[0].value, m_Zero()));
}

void Simplifier::reuseInverse(Value result, const DerivedIndices &indices) {
  if (!llvm::is_sorted(indices.dims) || !isUnplaced(result.getType()) ||
      result.getType() != indices.source.getType())
    return;
  result.replaceAllUsesWith(getInverse(indices.source));
  replaced.push_back(result.getDefiningOp());
}

/// Builds the element of `table` at the index `row` along `dim`. Its other
/// indices are those of `loops`.
static Value extractFromRow(ImplicitLocOpBuilder &b, Value table, unsigned dim,
                            Value row, ArrayRef<unsigned> loops) {
  SmallVector<Value> indices;
  for (auto [each, loop] : llvm::enumerate(loops))
    indices.push_back(
        each == dim ? b.createOrFold<arith::IndexCastOp>(b.getIndexType(), row)
                    : linalg::IndexOp::create(b, loop));
  return tensor::ExtractOp::create(b, table, indices);
}

Value Simplifier::buildGather(ScatterOp op, const DerivedIndices &indices) {
  Value inverse = getInverse(indices.source), result = op.getResult(0);
  ImplicitLocOpBuilder b(op.getLoc(), op);
  auto loops = llvm::to_vector(
      llvm::seq<unsigned>(cast<ShapedType>(result.getType()).getRank()));
  Value empty = shapes.buildEmpty(b, op.getLoc(), result, result.getType());
  return buildGeneric(b, inverse, empty, {indices.dims, loops},
                      [&](ValueRange elements) {
                        return extractFromRow(b, op.getInputs()[1], op.getDim(),
                                              elements[0], loops);
                      });
}

/// The gather and the sum are two ops, so that sharding sees that both are
/// linear in the updates. Fusion merges them later.
Value Simplifier::buildSumOfGathers(ScatterOp op,
                                    const DerivedIndices &indices) {
  Value inverse = getInverse(indices.source), dest = op.getOutputs().front();
  ImplicitLocOpBuilder b(op.getLoc(), op);
  unsigned dim = op.getDim(), rowDim = distinct.at(inverse).dim;
  SmallVector<OpFoldResult> shape = shapes.buildShape(b, op.getLoc(), dest);
  Type element = getElementTypeOrSelf(dest);
  if (isZero(dest) && isUnplaced(dest.getType()))
    dest = buildZeros(b, shape, element);

  // The terms have one more dimension, which comes right after `dim`.
  auto loops = llvm::to_vector(llvm::seq<unsigned>(shape.size() + 1));
  SmallVector<unsigned> kept = loops;
  kept.erase(kept.begin() + dim + 1);
  shape.insert(shape.begin() + dim + 1, b.getIndexAttr(indices.divisor));
  SmallVector<unsigned> inverseLoops;
  SmallVector<ReassociationIndices> groups;
  for (auto [sourceDim, each] : llvm::enumerate(indices.dims)) {
    groups.emplace_back();
    for (unsigned part : llvm::seq(sourceDim == rowDim ? 2U : 1U)) {
      groups.back().push_back(static_cast<int64_t>(inverseLoops.size()));
      inverseLoops.push_back(kept[each] + part);
    }
  }
  auto inverseShape = llvm::map_to_vector(
      inverseLoops, [&](unsigned loop) { return shape[loop]; });
  inverse = tensor::ExpandShapeOp::create(
      b,
      RankedTensorType::get(decomposeMixedValues(inverseShape).first,
                            b.getI64Type()),
      inverse, groups, inverseShape);

  Value terms = buildGeneric(
      b, inverse, tensor::EmptyOp::create(b, shape, element),
      {inverseLoops, loops}, [&](ValueRange elements) {
        return extractFromRow(b, op.getInputs()[1], dim, elements[0], kept);
      });
  return buildGeneric(b, terms, dest, {loops, kept}, [&](ValueRange elements) {
    return ArithBuilder(b, b.getLoc()).add(elements[1], elements[0]);
  });
}

void Simplifier::simplify(TopKOp op) {
  Value result = op.getResult(1);
  if (!isUnplaced(result.getType()))
    return;
  bool sorts = isSort(op, shapes);
  distinct[result] = {static_cast<unsigned>(op.getDim()), sorts};
  if (!sorts || !op.getSmallest())
    return;
  auto keys = matchIndices(op.getInputs().front(), op.getDim());
  if (keys && keys->divisor == 1 && distinct.at(keys->source).isPermutation)
    reuseInverse(result, *keys);
}

void Simplifier::simplify(ScatterOp op) {
  Value result = op.getResult(0), updates = op.getInputs()[1];
  auto indices = matchIndices(op.getInputs().front(), op.getDim());
  if (!indices)
    return;
  if (indices->divisor == 1)
    op.setUnique(true);
  if (!distinct.at(indices->source).isPermutation ||
      llvm::any_of(llvm::enumerate(indices->dims),
                   [&](auto each) {
                     return !shapes.areEqual(
                         shapes.getSize(indices->source, each.index()),
                         shapes.getSize(updates, each.value()));
                   }) ||
      !shapes.areEqual(shapes.getSize(updates, op.getDim()),
                       shapes.getSize(result, op.getDim()) * indices->divisor))
    return;

  // If each update has an index of its own, inverting the indices would cost as
  // much as a unique scatter.
  if (indices->divisor == 1 &&
      indices->dims.size() == shapes.getShape(updates).size()) {
    if (isInversion(op, shapes, analysis))
      reuseInverse(result, *indices);
    return;
  }
  if (op.getAccumulate() ? getElementTypeOrSelf(result).isInteger(1)
                         : indices->divisor != 1)
    return;
  result.replaceAllUsesWith(op.getAccumulate() ? buildSumOfGathers(op, *indices)
                                               : buildGather(op, *indices));
  replaced.push_back(op);
}

void Simplifier::run() {
  // The analyses cache their answers by value, so ops are erased only at the
  // end.
  for (Operation *op :
       llvm::to_vector(llvm::make_pointer_range(function.front()))) {
    if (auto topK = dyn_cast<TopKOp>(op))
      simplify(topK);
    else if (auto scatter = dyn_cast<ScatterOp>(op))
      simplify(scatter);
    else if (auto generic = dyn_cast<linalg::GenericOp>(op);
             generic && op->getNumResults() == 1 &&
             !generic.getOps<cf::AssertOp>().empty())
      analysis.analyzeElement(op->getResult(0),
                              analysis.addPositions(op->getResult(0)));
  }
  analysis.removeNeedlessChecks();
  eraseIfUnused(replaced);
}

namespace {
struct SimplifyIndexing
    : dtensor::impl::SimplifyIndexingPassBase<SimplifyIndexing> {
  void runOnOperation() override {
    func::FuncOp function = getOperation();
    if (!function.getBody().hasOneBlock() ||
        function.getOps<TopKOp>().empty() ||
        !llvm::all_of(function.getOps<DestinationStyleOpInterface>(),
                      [](auto op) { return op.hasPureTensorSemantics(); }))
      return markAllAnalysesPreserved();
    Simplifier(function).run();
  }
};
} // namespace
