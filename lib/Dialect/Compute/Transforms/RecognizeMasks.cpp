//===- RecognizeMasks.cpp - Causality, windows and lengths for masks ------===//
//
// IndexAnalysis gives the condition under which a mask makes a key visible, as
// a list of inequalities. Each that has one of these shapes becomes an option
// of the attention op:
//
//   key <= query + x           causal, with the offset x
//   key >  query + x - 512     a window of 512
//   key <  x                   the length x
//
// Here x depends at most on the batch index. The other inequalities make a new
// mask, which has only the dimensions that they depend on.
//
//===----------------------------------------------------------------------===//

#include "IndexAnalysis.h"
#include "dtensor/Dialect/Compute/IR/LibraryOps.h"
#include "dtensor/Dialect/Compute/Transforms/Passes.h"
#include "mlir/Dialect/Arith/Utils/Utils.h"
#include "mlir/IR/TypeUtilities.h"

#include <bitset>

namespace mlir::dtensor {
#define GEN_PASS_DEF_RECOGNIZEMASKSPASS
#include "dtensor/Dialect/Compute/Transforms/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;

/// The dimensions of a mask.
static constexpr unsigned batchDim = 0, queryDim = 2, keyDim = 3, maskRank = 4;
using Dims = std::bitset<maskRank>;

/// An additive mask hides a key if it adds at most this: the sum absorbs the
/// score, and its softmax weight is 0. `finfo.min` of f32 and bf16 qualifies,
/// but that of f16 does not.
static constexpr double hidingTerm = -1e30;

/// Computed bounds are clamped to this. It exceeds any position, and a kernel
/// can still add a position to it without overflow.
static constexpr int64_t maxBound = int64_t{1} << 61;

namespace {
/// Analyzes the mask of one attention op. In front of that op, it builds the
/// operands that replace the mask.
class MaskReader {
public:
  MaskReader(Operation *op, Value mask, Shapes &shapes,
             IndexAnalysis &analysis);

  /// Sets only the options that decide which keys are visible.
  compute::AttentionOptions run();

private:
  /// Sets `remaining` to the condition under which the mask makes a key
  /// visible. Returns false if that is not known.
  bool findVisible();
  Dims getDependence(const LinearExpr &expr) const;
  /// Returns x if `slack >= 0` is equivalent to `key <= query + x` (for a
  /// `sign` of 1) or `key >= query + x` (for -1). Unless `followsQuery`, the
  /// bound has no `query` term.
  std::optional<LinearExpr> matchBound(const LinearExpr &slack, int64_t sign,
                                       bool followsQuery) const;
  void takeCausality();
  void takeLength();
  bool showsEachQueryAKey();

  /// Builds a tensor with the mask's sizes in `dims`, and size 1 elsewhere.
  Value buildTensor(Dims dims, unsigned rank, Type element,
                    function_ref<Value()> buildElement);
  Value buildSum(const LinearExpr &expr, Type type);
  Value buildInteger(const LinearExpr &expr);
  Value buildVariable(unsigned number);
  Value buildPerSequence(const LinearExpr &expr) {
    return buildTensor(getDependence(expr), 1, b.getI64Type(),
                       [&] { return buildInteger(expr); });
  }
  Value buildMask(Dims dims);

  Value mask;
  Shapes &shapes;
  IndexAnalysis &analysis;
  ImplicitLocOpBuilder b;
  /// Inserts before everything that `b` builds, and so outside any generic.
  SizeBuilder sizes;
  AffineExpr queries, keys;
  Indices positions;
  /// Maps the variable of each of `positions` to its dimension of the mask.
  DenseMap<unsigned, unsigned> dimOf;
  /// Whether the mask hides keys with a finite number instead of -inf. If it
  /// hides all keys from a query, the softmax is then uniform instead of zero.
  bool hidesFinitely = false;
  Condition remaining;
  std::optional<LinearExpr> offset, length;
  int64_t window = 0;
};
} // namespace

MaskReader::MaskReader(Operation *op, Value mask, Shapes &shapes,
                       IndexAnalysis &analysis)
    : mask(mask), shapes(shapes), analysis(analysis), b(op->getLoc(), op),
      sizes(OpBuilder(arith::ConstantIndexOp::create(b, 0)), op->getLoc(),
            shapes),
      queries(shapes.getSize(op->getOperand(0), 2)),
      keys(shapes.getSize(op->getOperand(1), 2)) {
  for (auto [dim, size] : llvm::enumerate(shapes.getShape(mask))) {
    positions.push_back(analysis.addPosition(size));
    for (unsigned variable : llvm::make_first_range(positions.back().terms))
      dimOf[variable] = dim;
  }
}

bool MaskReader::findVisible() {
  std::optional<Condition> visible;
  ScalarFacts facts = analysis.analyzeElement(mask, positions);
  for (const auto &[value, condition] : facts.cases) {
    auto term = dyn_cast<FloatAttr>(value);
    if (term ? term.getValue().isZero() : cast<BoolAttr>(value).getValue()) {
      // Give up if the condition is unknown, or if two cases (0 and -0) both
      // make the key visible.
      if (!condition || visible)
        return false;
      visible = condition;
    } else if (term) {
      if (term.getValue().isNaN() || term.getValueAsDouble() > hidingTerm)
        return false;
      hidesFinitely = term.getValue().isFinite();
    }
  }
  if (!visible)
    return false;
  // Drops each inequality that another implies.
  for (const LinearExpr &slack : *visible) {
    if (llvm::any_of(remaining, [&](const LinearExpr &other) {
          return analysis.isNonNegative(slack - other);
        }))
      continue;
    llvm::erase_if(remaining, [&](const LinearExpr &other) {
      return analysis.isNonNegative(other - slack);
    });
    remaining.push_back(slack);
  }
  return true;
}

Dims MaskReader::getDependence(const LinearExpr &expr) const {
  Dims dims;
  for (unsigned number : llvm::make_first_range(expr.terms)) {
    const IndexVariable &variable = analysis.getVariable(number);
    if (!variable.tensor)
      dims.set(dimOf.at(number));
    for (const LinearExpr &index : variable.indices)
      dims |= getDependence(index);
  }
  return dims;
}

std::optional<LinearExpr> MaskReader::matchBound(const LinearExpr &slack,
                                                 int64_t sign,
                                                 bool followsQuery) const {
  LinearExpr bound = slack * sign + positions[keyDim];
  if (followsQuery)
    bound = bound - positions[queryDim];
  // The mask must have the dimensions that the bound uses, not broadcast them.
  bool hasPositions =
      !positions[keyDim].terms.empty() &&
      (!followsQuery || queries == 1 || !positions[queryDim].terms.empty());
  if (!hasPositions || getDependence(bound).reset(batchDim).any())
    return std::nullopt;
  return bound;
}

void MaskReader::takeCausality() {
  for (LinearExpr &upper : remaining) {
    std::optional<LinearExpr> last = matchBound(upper, 1, true);
    if (!last)
      continue;
    for (LinearExpr &lower : remaining) {
      std::optional<LinearExpr> first = matchBound(lower, -1, true);
      int64_t width =
          first ? analysis.getConstant(*last - *first + 1).value_or(0) : 0;
      if (width < 1)
        continue;
      offset = last;
      window = width;
      // Erase the later one first, so that the other pointer stays valid.
      remaining.erase(std::max(&upper, &lower));
      remaining.erase(std::min(&upper, &lower));
      return;
    }
  }
  for (LinearExpr &upper : remaining) {
    std::optional<LinearExpr> last = matchBound(upper, 1, true);
    // With one query, a bound that is read from a tensor is left for
    // `takeLength`, since a length is simpler than causality.
    if (last && (queries != 1 || last->terms.empty())) {
      offset = last;
      remaining.erase(&upper);
      return;
    }
  }
}

void MaskReader::takeLength() {
  for (LinearExpr &upper : remaining) {
    if (std::optional<LinearExpr> last = matchBound(upper, 1, false)) {
      length = *last + 1;
      remaining.erase(&upper);
      return;
    }
  }
}

bool MaskReader::showsEachQueryAKey() {
  Condition needed;
  for (const LinearExpr &count :
       {LinearExpr{keys}, length.value_or(LinearExpr{keys})}) {
    needed.push_back(count + -1);
    // The last query's window must begin before the keys end.
    if (offset && window != 0)
      needed.push_back(count - *offset - LinearExpr{queries} + (window - 1));
  }
  if (offset)
    needed.push_back(*offset);
  return remaining.empty() &&
         llvm::all_of(needed, [&](const LinearExpr &slack) {
           return analysis.isNonNegative(slack);
         });
}

Value MaskReader::buildVariable(unsigned number) {
  const IndexVariable &variable = analysis.getVariable(number);
  if (!variable.tensor)
    return linalg::IndexOp::create(b, dimOf.at(number));
  auto indices =
      llvm::map_to_vector(variable.indices, [&](const LinearExpr &index) {
        // Use the loop's own index where possible, so that the tensor can be
        // sharded along with the loop.
        for (auto [position, dim] : dimOf)
          if (analysis.getConstant(index - positions[dim]) == 0)
            return buildVariable(position);
        return b.createOrFold<arith::IndexCastOp>(b.getIndexType(),
                                                  buildInteger(index));
      });
  Value element = tensor::ExtractOp::create(b, variable.tensor, indices);
  if (variable.divisor == 1 && variable.modulus == 0)
    return element;
  if (!element.getType().isInteger(64))
    element = arith::ExtUIOp::create(b, b.getI64Type(), element);
  element = b.createOrFold<arith::DivSIOp>(
      element, arith::ConstantIntOp::create(b, variable.divisor, 64));
  if (variable.modulus == 0)
    return element;
  return arith::RemSIOp::create(
      b, element, arith::ConstantIntOp::create(b, variable.modulus, 64));
}

/// Builds `expr` with arithmetic in `type`. The sum may wrap around in i64, and
/// may be rounded in f64.
Value MaskReader::buildSum(const LinearExpr &expr, Type type) {
  auto convert = [&](Value x) {
    if (x.getType().isIndex())
      x = b.createOrFold<arith::IndexCastOp>(b.getI64Type(), x);
    return convertScalarToDtype(b, b.getLoc(), x, type,
                                /*isUnsignedCast=*/x.getType().isInteger(1));
  };
  ArithBuilder math(b, b.getLoc());
  Value sum = convert(sizes.build(expr.base));
  for (auto [variable, coefficient] : expr.terms) {
    Value element = convert(buildVariable(variable));
    Value factor = convert(arith::ConstantIntOp::create(b, coefficient, 64));
    sum = math.add(math.mul(element, factor), sum);
  }
  return sum;
}

Value MaskReader::buildInteger(const LinearExpr &expr) {
  Value sum = buildSum(expr, b.getI64Type());
  // A model may use the largest integer to mean "no bound". Moving terms across
  // a comparison can then overflow where the model's own code does not, so a
  // sum of loaded i64 values is clamped.
  if (llvm::none_of(llvm::make_first_range(expr.terms), [&](unsigned number) {
        Value tensor = analysis.getVariable(number).tensor;
        return tensor && getElementTypeOrSelf(tensor).isInteger(64);
      }))
    return sum;
  Value rounded = buildSum(expr, b.getF64Type());
  ArithBuilder math(b, b.getLoc());
  for (int64_t bound : {-maxBound, maxBound}) {
    Value limit = arith::ConstantOp::create(
        b, b.getF64FloatAttr(static_cast<double>(bound)));
    Value isBeyond =
        bound < 0 ? math.slt(rounded, limit) : math.sgt(rounded, limit);
    sum =
        math.select(isBeyond, arith::ConstantIntOp::create(b, bound, 64), sum);
  }
  return sum;
}

Value MaskReader::buildTensor(Dims dims, unsigned rank, Type element,
                              function_ref<Value()> buildElement) {
  SmallVector<OpFoldResult> shape =
      sizes.build(cast<ShapedType>(mask.getType()), shapes.getShape(mask));
  shape.truncate(rank);
  for (unsigned dim : llvm::seq(rank))
    if (!dims[dim])
      shape[dim] = b.getIndexAttr(1);
  Value empty = tensor::EmptyOp::create(b, shape, element);
  return linalg::GenericOp::create(b, empty.getType(), ValueRange(), empty,
                                   b.getMultiDimIdentityMap(rank),
                                   SmallVector<utils::IteratorType>(
                                       rank, utils::IteratorType::parallel),
                                   [&](OpBuilder &, Location, ValueRange) {
                                     linalg::YieldOp::create(b, buildElement());
                                   })
      .getResult(0);
}

Value MaskReader::buildMask(Dims dims) {
  return buildTensor(dims, maskRank, b.getI1Type(), [&] {
    Value isVisible;
    for (const LinearExpr &slack : remaining) {
      Value number = buildInteger(slack);
      Value holds =
          arith::CmpIOp::create(b, arith::CmpIPredicate::sge, number,
                                arith::ConstantIntOp::create(b, 0, 64));
      isVisible =
          isVisible ? arith::AndIOp::create(b, isVisible, holds) : holds;
    }
    return isVisible;
  });
}

compute::AttentionOptions MaskReader::run() {
  compute::AttentionOptions options;
  options.mask = mask;
  if (!Shapes::dependsOnlyOnSizes(queries) ||
      !Shapes::dependsOnlyOnSizes(keys) || !findVisible())
    return options;
  takeCausality();
  takeLength();
  if (hidesFinitely && !showsEachQueryAKey())
    return options;

  options.window = window;
  if (offset) {
    options.isCausal = true;
    options.offset = sizes.build(offset->base);
    if (!offset->terms.empty())
      options.offsets = buildPerSequence({shapes.constant(0), offset->terms});
  }
  if (length)
    options.lengths = buildPerSequence(*length);
  Dims dims, own;
  for (const LinearExpr &slack : remaining)
    dims |= getDependence(slack);
  for (const LinearExpr &position : positions)
    own |= getDependence(position);
  // Keep the original mask if a new one would be no smaller, or would depend on
  // both the query and the key. The options still let kernels skip tiles.
  if (remaining.empty())
    options.mask = nullptr;
  else if (dims != own && !(dims[queryDim] && dims[keyDim]))
    options.mask = buildMask(dims);
  return options;
}

namespace {
struct RecognizeMasks : dtensor::impl::RecognizeMasksPassBase<RecognizeMasks> {
  void runOnOperation() override {
    func::FuncOp function = getOperation();
    if (!function.getBody().hasOneBlock())
      return;
    auto ops = llvm::filter_to_vector(
        llvm::make_pointer_range(function.front()), [](Operation *op) {
          if (!compute::isAttention(op) || op->hasAttr("storage_maps") ||
              op->getNumResults() == 0 ||
              llvm::any_of(op->getResultTypes(), isPlaced))
            return false;
          compute::AttentionOptions given = compute::getAttentionOptions(op);
          return given.mask && !given.isCausal && !given.lengths;
        });
    if (ops.empty())
      return markAllAnalysesPreserved();

    Shapes shapes(function);
    IndexAnalysis analysis(shapes);
    // All layers that use one mask, and their backwards, share its replacement.
    DenseMap<std::tuple<Value, AffineExpr, AffineExpr>,
             compute::AttentionOptions>
        replacements;
    for (Operation *op : ops) {
      compute::AttentionOptions given = compute::getAttentionOptions(op);
      auto [entry, isNew] = replacements.try_emplace(
          {given.mask, shapes.getSize(op->getOperand(0), 2),
           shapes.getSize(op->getOperand(1), 2)});
      if (isNew)
        entry->second = MaskReader(op, given.mask, shapes, analysis).run();
      compute::AttentionOptions options = entry->second;
      options.scale = given.scale;
      options.dropout = given.dropout;
      options.seed = given.seed;
      compute::setAttentionOptions(op, options);
    }
    // Erase bounds checks that cannot fail, which would keep ops of the old
    // mask alive.
    analysis.removeNeedlessChecks();
  }
};
} // namespace
