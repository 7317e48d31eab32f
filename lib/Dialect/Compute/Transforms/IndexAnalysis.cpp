//===- IndexAnalysis.cpp - Elements as formulas of their indices ----------===//

#include "IndexAnalysis.h"

#include "dtensor/Dialect/Compute/IR/Compute.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlowOps.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/Matchers.h"
#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/TypeSwitch.h"
#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;
using namespace mlir::dtensor;

/// A mask is computed by a few dozen ops. These limits keep the analysis from
/// walking a whole model.
static constexpr unsigned maxDepth = 64, maxSteps = 1024;
/// Larger numbers count as unknown, so that the analysis itself cannot
/// overflow.
static constexpr int64_t maxConstant = int64_t{1} << 40, maxFactor = 1 << 16;

static bool isWithin(int64_t number, int64_t limit) {
  return -limit <= number && number <= limit;
}

//===----------------------------------------------------------------------===//
// Linear expressions
//===----------------------------------------------------------------------===//

LinearExpr LinearExpr::operator+(const LinearExpr &other) const {
  LinearExpr sum = {base + other.base, terms};
  for (auto [variable, coefficient] : other.terms) {
    sum.terms[variable] += coefficient;
    if (sum.terms[variable] == 0)
      sum.terms.erase(variable);
  }
  return sum;
}

LinearExpr LinearExpr::operator*(int64_t factor) const {
  LinearExpr product = {base * factor};
  if (factor != 0)
    for (auto [variable, coefficient] : terms)
      product.terms[variable] = coefficient * factor;
  return product;
}

int64_t LinearExpr::getCoefficient(unsigned variable) const {
  auto term = terms.find(variable);
  return term == terms.end() ? 0 : term->second;
}

LinearExpr IndexAnalysis::addVariable(const IndexVariable &variable) {
  variables.push_back(variable);
  return {shapes.constant(0), {{variables.size() - 1, 1}}};
}

LinearExpr IndexAnalysis::addPosition(AffineExpr size) {
  return size == 1 ? constant(0) : addVariable({size, nullptr, {}});
}

Indices IndexAnalysis::addPositions(Value tensor) {
  return llvm::map_to_vector<0>(shapes.getShape(tensor), [&](AffineExpr size) {
    return addPosition(size);
  });
}

const IndexVariable *IndexAnalysis::getOnlyVariable(const LinearExpr &expr) {
  if (expr.terms.size() != 1 || expr.terms.begin()->second != 1 ||
      getConstant({expr.base}) != 0)
    return nullptr;
  return &variables[expr.terms.begin()->first];
}

std::optional<LinearExpr> IndexAnalysis::lift(OpFoldResult index) {
  AffineExpr expr = shapes.lift(index);
  if (!Shapes::dependsOnlyOnSizes(expr) ||
      !isWithin(shapes.evaluate(expr, Sizes::Sample::Typical), maxConstant))
    return std::nullopt;
  return LinearExpr{expr};
}

bool IndexAnalysis::isNonNegative(const LinearExpr &expr) {
  AffineExpr lowest = expr.base;
  for (auto [number, coefficient] : expr.terms) {
    AffineExpr size = variables[number].size;
    if (!size)
      return false;
    if (coefficient < 0)
      lowest = lowest + (size - 1) * coefficient;
  }
  return shapes.isNonNegative(lowest);
}

std::optional<int64_t> IndexAnalysis::getConstant(const LinearExpr &expr) {
  if (!expr.terms.empty())
    return std::nullopt;
  int64_t typical = shapes.evaluate(expr.base, Sizes::Sample::Typical);
  if (!isWithin(typical, maxConstant) ||
      !shapes.areEqual(expr.base, shapes.constant(typical)))
    return std::nullopt;
  return typical;
}

/// Whether `number` is within the analysis's limits, and cannot overflow
/// `type`.
bool IndexAnalysis::fits(const LinearExpr &number, Type type) {
  if (!isWithin(shapes.evaluate(number.base, Sizes::Sample::Typical),
                maxConstant) ||
      !llvm::all_of(llvm::make_second_range(number.terms),
                    [](int64_t each) { return isWithin(each, maxFactor); }))
    return false;
  if (type.isIndex() || type.isInteger(64))
    return true;
  unsigned bits = type.getIntOrFloatBitWidth();
  return bits > 1 && bits <= 32 &&
         isNonNegative(number + -llvm::minIntN(bits)) &&
         isNonNegative(constant(llvm::maxIntN(bits)) - number);
}

//===----------------------------------------------------------------------===//
// Scalars
//===----------------------------------------------------------------------===//

static TypedAttr getOnlyValue(const ScalarFacts &facts) {
  return facts.cases.size() == 1 ? facts.cases.front().value : nullptr;
}

static ScalarFacts describeAnyValue(Type type) {
  if (!type.isInteger(1))
    return {};
  Builder b(type.getContext());
  return {std::nullopt,
          {{cast<TypedAttr>(b.getBoolAttr(true)), std::nullopt},
           {cast<TypedAttr>(b.getBoolAttr(false)), std::nullopt}}};
}

ScalarFacts IndexAnalysis::describeConstant(TypedAttr value) {
  ScalarFacts facts = {std::nullopt, {{value, Condition()}}};
  auto integer = dyn_cast<IntegerAttr>(value);
  if (integer && !value.getType().isInteger(1))
    if (std::optional<int64_t> number = integer.getValue().trySExtValue();
        number && isWithin(*number, maxConstant))
      facts.number = constant(*number);
  return facts;
}

/// Builds the facts for a scalar with one case, or with two of which exactly
/// one holds. Inequalities that are always true are dropped.
ScalarFacts
IndexAnalysis::describeCases(SmallVector<ScalarFacts::Case, 0> cases) {
  if (cases.front().value == cases.back().value)
    return describeConstant(cases.front().value);
  auto negate = [](const LinearExpr &slack) { return slack * -1 + -1; };
  for (unsigned index : {0, 1}) {
    auto &[value, condition] = cases[index];
    ScalarFacts::Case &other = cases[1 - index];
    if (!condition)
      continue;
    llvm::erase_if(*condition, [&](const LinearExpr &slack) {
      return isNonNegative(slack);
    });
    if (condition->empty())
      return describeConstant(value);
    if (llvm::any_of(*condition, [&](const LinearExpr &slack) {
          return isNonNegative(negate(slack));
        }))
      return describeConstant(other.value);
    if (condition->size() == 1 && !other.condition)
      other.condition = Condition{negate(condition->front())};
  }
  return {std::nullopt, std::move(cases)};
}

/// Folds `op` on constant `operands`. Returns null if it does not fold.
static TypedAttr foldConstants(Operation *op, ArrayRef<Attribute> operands) {
  // Fold a detached clone whose operands are block arguments, so that the
  // folder can neither modify `op` nor look at its producers.
  Block block;
  Operation *copy = op->clone();
  block.push_back(copy);
  for (OpOperand &operand : copy->getOpOperands())
    operand.set(block.addArgument(operand.get().getType(), op->getLoc()));
  SmallVector<OpFoldResult> results;
  if (failed(copy->fold(operands, results)) || results.empty())
    return nullptr;
  auto result = dyn_cast<Attribute>(results.front());
  if (auto value = dyn_cast<Value>(results.front()))
    result = operands[cast<BlockArgument>(value).getArgNumber()];
  return isa<IntegerAttr, FloatAttr>(result) ? cast<TypedAttr>(result)
                                             : nullptr;
}

/// Builds the truth table of `op`, by folding it on each combination of its
/// operands' cases. A result's condition is known if it is a conjunction: it
/// needs one case of some operands, and does not depend on the others.
ScalarFacts IndexAnalysis::tabulate(Operation *op,
                                    ArrayRef<ScalarFacts> operands) {
  // Bit i of a row's number selects the case of operand i.
  llvm::MapVector<TypedAttr, SmallVector<unsigned>> rowsByResult;
  for (unsigned row : llvm::seq(1U << operands.size())) {
    SmallVector<Attribute> values;
    for (auto [index, operand] : llvm::enumerate(operands))
      if (unsigned chosen = row >> index & 1; chosen < operand.cases.size())
        values.push_back(operand.cases[chosen].value);
    if (values.size() < operands.size())
      continue;
    TypedAttr result = foldConstants(op, values);
    if (!result)
      return {};
    rowsByResult[result].push_back(row);
  }
  if (rowsByResult.empty() || rowsByResult.size() > 2)
    return {};

  SmallVector<ScalarFacts::Case, 0> cases;
  for (const auto &[result, rows] : rowsByResult) {
    unsigned varying = 0;
    for (unsigned row : rows)
      varying |= row ^ rows.front();
    bool isKnown = rows.size() == size_t{1} << llvm::popcount(varying);
    Condition condition;
    for (auto [index, operand] : llvm::enumerate(operands)) {
      if (varying >> index & 1)
        continue;
      const auto &needed = operand.cases[rows.front() >> index & 1].condition;
      isKnown &= needed.has_value();
      llvm::append_range(condition, needed.value_or(Condition()));
    }
    // Limit a condition's length, which each repeated `x & x` would double.
    isKnown &= condition.size() <= maxDepth;
    cases.push_back(
        {result, isKnown ? std::optional(condition) : std::nullopt});
  }
  return describeCases(std::move(cases));
}

ScalarFacts IndexAnalysis::compare(arith::CmpIOp op, const ScalarFacts &lhs,
                                   const LinearExpr &rhs) {
  auto isIf = [&](bool answer, const Condition &condition) {
    ScalarFacts facts = describeAnyValue(op.getType());
    facts.cases[answer ? 0 : 1].condition = condition;
    return describeCases(facts.cases);
  };
  if (!lhs.number)
    return {};
  const LinearExpr &left = *lhs.number;
  auto isAtMost = [&](const LinearExpr &bound) {
    Condition condition;
    for (const LinearExpr &each : lhs.maximumOf)
      condition.push_back(bound - each);
    if (condition.empty())
      condition.push_back(bound - left);
    return condition;
  };
  using enum arith::CmpIPredicate;
  switch (arith::CmpIPredicate predicate = op.getPredicate()) {
  case eq:
  case ne:
    return isIf(predicate == eq, {left - rhs, rhs - left});
  case slt:
  case sge:
    return isIf(predicate == slt, isAtMost(rhs + -1));
  case sle:
  case sgt:
    return isIf(predicate == sle, isAtMost(rhs));
  default:
    return {};
  }
}

/// Only an element with a known range, divided by a constant, is understood.
std::optional<LinearExpr> IndexAnalysis::divide(const LinearExpr &lhs,
                                                const LinearExpr &rhs,
                                                bool wantsRemainder) {
  const IndexVariable *dividend = getOnlyVariable(lhs);
  int64_t divisor = getConstant(rhs).value_or(0);
  if (!dividend || !dividend->tensor || !dividend->size ||
      dividend->modulus != 0 || divisor < 1 ||
      divisor > maxFactor / dividend->divisor)
    return std::nullopt;
  IndexVariable result = *dividend;
  if (wantsRemainder) {
    result.size = shapes.constant(divisor);
    result.modulus = divisor;
  } else {
    result.size = result.size.ceilDiv(divisor);
    result.divisor *= divisor;
  }
  return addVariable(result);
}

std::optional<LinearExpr> IndexAnalysis::calculate(Operation *op,
                                                   const Indices &operands) {
  using namespace arith;
  const LinearExpr &lhs = operands.front(), &rhs = operands.back();
  if (isa<IndexCastOp, ExtSIOp, TruncIOp>(op))
    return lhs;
  if (isa<AddIOp, SubIOp>(op))
    return isa<AddIOp>(op) ? lhs + rhs : lhs - rhs;
  if (isa<DivSIOp, FloorDivSIOp, RemSIOp>(op))
    return divide(lhs, rhs, isa<RemSIOp>(op));
  for (auto [first, second] : {std::tie(lhs, rhs), std::tie(rhs, lhs)}) {
    if (isa<MinSIOp, MaxSIOp>(op) && isNonNegative(second - first))
      return isa<MinSIOp>(op) ? first : second;
    if (std::optional<int64_t> factor = getConstant(first);
        isa<MulIOp>(op) && factor && isWithin(*factor, maxFactor))
      return second * *factor;
  }
  return std::nullopt;
}

ScalarFacts IndexAnalysis::analyzeScalarOp(Operation *op,
                                           ArrayRef<ScalarFacts> operands) {
  Indices numbers;
  for (const ScalarFacts &operand : operands)
    if (operand.number)
      numbers.push_back(*operand.number);
  bool areNumbers = numbers.size() == operands.size();

  if (auto extract = dyn_cast<tensor::ExtractOp>(op)) {
    bool arePositions = llvm::all_of(numbers, [&](const LinearExpr &index) {
      return llvm::none_of(llvm::make_first_range(index.terms),
                           [&](unsigned i) { return variables[i].tensor; });
    });
    if (!arePositions || numbers.size() != extract.getIndices().size() ||
        extract.getTensor().getParentBlock() == op->getBlock())
      return {};
    return analyzeElement(extract.getTensor(), numbers);
  }
  if (!isa_and_present<arith::ArithDialect, math::MathDialect>(
          op->getDialect()) ||
      operands.empty() || !op->getResultTypes()[0].isIntOrIndexOrFloat())
    return {};
  if (isa<arith::SelectOp>(op))
    if (TypedAttr choice = getOnlyValue(operands[0]))
      return operands[cast<IntegerAttr>(choice).getValue().isZero() ? 2 : 1];
  if (ScalarFacts facts = tabulate(op, operands); !facts.cases.empty())
    return facts;
  if (!areNumbers)
    return {};
  if (auto comparison = dyn_cast<arith::CmpIOp>(op))
    return compare(comparison, operands[0], numbers[1]);
  std::optional<LinearExpr> number = calculate(op, numbers);
  if (!number && isa<arith::MaxSIOp>(op))
    return {std::nullopt, {}, numbers};
  if (!number || !fits(*number, op->getResultTypes()[0]))
    return {};
  return {number, {}};
}

ScalarFacts IndexAnalysis::lookUp(Value scalar, const Scalars &scalars) {
  if (TypedAttr value; scalar.getType().isIntOrIndexOrFloat() &&
                       matchPattern(scalar, m_Constant(&value)) &&
                       isa<IntegerAttr, FloatAttr>(value))
    return describeConstant(value);
  ScalarFacts facts = scalars.lookup(scalar);
  if (facts.number || !facts.cases.empty() || !facts.maximumOf.empty())
    return facts;
  if (!scalars.contains(scalar) &&
      (scalar.getType().isIndex() || scalar.getType().isInteger(64)))
    return {lift(scalar), {}};
  return describeAnyValue(scalar.getType());
}

IndexAnalysis::Scalars IndexAnalysis::analyzeBody(linalg::LinalgOp op,
                                                  const Indices &loops) {
  analyzedBodies.insert(op);
  Scalars scalars;
  for (OpOperand *operand : op.getOpOperandsMatchingBBargs()) {
    ScalarFacts facts;
    AffineMap map = op.getMatchingIndexingMap(operand);
    if (op.isScalar(operand)) {
      facts = lookUp(operand->get(), scalars);
    } else if (op.isDpsInput(operand) &&
               map.dropZeroResults().isProjectedPermutation()) {
      Indices indices;
      for (AffineExpr expr : map.getResults()) {
        auto loop = dyn_cast<AffineDimExpr>(expr);
        indices.push_back(loop ? loops[loop.getPosition()] : constant(0));
      }
      facts = analyzeElement(operand->get(), indices);
    }
    scalars[op.getMatchingBlockArgument(operand)] = facts;
  }
  for (Operation &inner : *op.getBlock()) {
    if (auto index = dyn_cast<linalg::IndexOp>(inner)) {
      scalars[index] = {loops[index.getDim()], {}};
    } else if (inner.getNumResults() == 1) {
      ScalarFacts facts = analyzeScalarOp(
          &inner, llvm::map_to_vector<0>(inner.getOperands(), [&](Value each) {
            return lookUp(each, scalars);
          }));
      scalars[inner.getResult(0)] = facts;
    }
  }
  return scalars;
}

//===----------------------------------------------------------------------===//
// Tensors
//===----------------------------------------------------------------------===//

/// Only reshapes that add or drop dimensions of size 1 are understood.
ScalarFacts IndexAnalysis::analyzeReshape(Operation *reshape,
                                          const Indices &indices) {
  Value source = reshape->getOperand(0);
  Indices kept;
  for (auto [index, size] :
       llvm::zip_equal(indices, shapes.getShape(reshape->getResult(0))))
    if (size != 1)
      kept.push_back(index);
  SmallVector<AffineExpr> shape = shapes.getShape(source);
  auto withoutOnes = [](ArrayRef<AffineExpr> sizes) {
    return llvm::filter_to_vector(sizes,
                                  [](AffineExpr size) { return size != 1; });
  };
  if (!llvm::equal(
          withoutOnes(shape),
          withoutOnes(shapes.getShape(reshape->getResult(0))),
          [&](AffineExpr a, AffineExpr b) { return areEqual({a}, {b}); }))
    return {};
  for (auto [dim, size] : llvm::enumerate(shape))
    if (size == 1)
      kept.insert(kept.begin() + dim, constant(0));
  return analyzeElement(source, kept);
}

ScalarFacts IndexAnalysis::analyzeSlice(tensor::ExtractSliceOp slice,
                                        const Indices &indices) {
  llvm::SmallBitVector dropped = slice.getDroppedDims();
  const LinearExpr *next = indices.begin();
  Indices inSource;
  for (auto [dim, offset, stride] :
       llvm::enumerate(slice.getMixedOffsets(), slice.getStaticStrides())) {
    std::optional<LinearExpr> first = lift(offset);
    if (!first || !isWithin(stride, maxFactor))
      return {};
    inSource.push_back(dropped[dim] ? *first : *first + *next++ * stride);
    if (!fits(inSource.back(), IndexType::get(slice.getContext())))
      return {};
  }
  return analyzeElement(slice.getSource(), inSource);
}

/// The facts about a scalar that is `inside` where `condition` holds, and
/// `outside` elsewhere. Either of the two may have been analyzed at
/// out-of-range indices, so the result is known only if both are constants.
ScalarFacts IndexAnalysis::analyzeChoice(const Condition &condition,
                                         const ScalarFacts &inside,
                                         const ScalarFacts &outside) {
  if (!getOnlyValue(inside) || !getOnlyValue(outside))
    return {};
  return describeCases({{getOnlyValue(inside), condition},
                        {getOnlyValue(outside), std::nullopt}});
}

ScalarFacts IndexAnalysis::analyzeInsertion(tensor::InsertSliceOp insert,
                                            const Indices &indices) {
  if (!insert.hasUnitStride() || insert.getDroppedDims().any())
    return {};
  Indices inSource;
  Condition isInside;
  for (auto [index, offset, size] :
       llvm::zip_equal(indices, insert.getMixedOffsets(),
                       shapes.getShape(insert.getSource()))) {
    std::optional<LinearExpr> first = lift(offset);
    if (!first || !Shapes::dependsOnlyOnSizes(size))
      return {};
    inSource.push_back(index - *first);
    isInside.append({inSource.back(), LinearExpr{size - 1} - inSource.back()});
  }
  ScalarFacts inside = analyzeElement(insert.getSource(), inSource);
  if (llvm::all_of(isInside, [&](const LinearExpr &slack) {
        return isNonNegative(slack);
      }))
    return inside;
  return analyzeChoice(isInside, inside,
                       analyzeElement(insert.getDest(), indices));
}

ScalarFacts IndexAnalysis::analyzeConcat(ValueRange parts, unsigned dim,
                                         Indices indices) {
  if (parts.size() == 1)
    return analyzeElement(parts.front(), indices);
  AffineExpr size = shapes.getSize(parts.front(), dim);
  if (!Shapes::dependsOnlyOnSizes(size) || parts.size() > maxDepth)
    return {};
  LinearExpr index = indices[dim], slack = LinearExpr{size - 1} - index;
  ScalarFacts first = analyzeElement(parts.front(), indices);
  if (isNonNegative(slack))
    return first;
  indices[dim] = index - LinearExpr{size};
  ScalarFacts rest = analyzeConcat(parts.drop_front(), dim, indices);
  if (isNonNegative(indices[dim]))
    return rest;
  // If the first input has one element, the formula for the rest may hold at
  // index 0 too, as in cat([-1], arange(n)).
  if (size == 1 && first.number && rest.number && !index.terms.empty()) {
    LinearExpr difference = *rest.number - *first.number;
    int64_t slope = difference.getCoefficient(index.terms.begin()->first);
    if (areEqual(difference, index * slope))
      return {rest.number, {}};
  }
  return analyzeChoice({slack}, first, rest);
}

/// The map from the dimensions of the result of `op` to its loops. Null unless
/// `op` has one result, and one iteration for each of its elements.
static AffineMap mapResultToLoops(linalg::LinalgOp op) {
  if (op->getNumResults() != 1 || !op.hasPureTensorSemantics())
    return {};
  AffineMap map = op.getMatchingIndexingMap(op.getDpsInitOperand(0));
  if (!map.isPermutation())
    return {};
  return map.isEmpty() ? map : inversePermutation(map);
}

ScalarFacts IndexAnalysis::analyzeResult(OpResult result,
                                         const Indices &indices) {
  auto analyzeOperand = [&](Operation *op) {
    return isa<RankedTensorType>(op->getOperand(0).getType())
               ? analyzeElement(op->getOperand(0), indices)
               : ScalarFacts();
  };
  return TypeSwitch<Operation *, ScalarFacts>(result.getOwner())
      .Case([&](linalg::LinalgOp op) -> ScalarFacts {
        AffineMap toLoops = mapResultToLoops(op);
        if (!toLoops)
          return {};
        Indices loops;
        for (unsigned loop : llvm::seq(toLoops.getNumResults()))
          loops.push_back(indices[toLoops.getDimPosition(loop)]);
        return lookUp(op.getBlock()->getTerminator()->getOperand(0),
                      analyzeBody(op, loops));
      })
      .Case<tensor::CastOp, RedistributeOp>(analyzeOperand)
      .Case([&](FromLocalOp op) {
        if (!isLocalShard(op.getInput().getType()))
          return analyzeOperand(op);
        auto left = op.getInput().getDefiningOp<ToLocalOp>();
        return left && left.getInput().getType() == op.getType()
                   ? analyzeOperand(left)
                   : ScalarFacts();
      })
      .Case<tensor::ExpandShapeOp, tensor::CollapseShapeOp>(
          [&](Operation *op) { return analyzeReshape(op, indices); })
      .Case(
          [&](tensor::ExtractSliceOp op) { return analyzeSlice(op, indices); })
      .Case([&](tensor::InsertSliceOp op) {
        return analyzeInsertion(op, indices);
      })
      .Case([&](tensor::ConcatOp op) {
        return analyzeConcat(op.getInputs(), op.getDim(), indices);
      })
      .Case([&](compute::ScanOp op) {
        // Only a scan of all zeros is understood: it is all zeros.
        Value input = op.getInputs().front();
        Indices anywhere = indices;
        anywhere[op.getDim()] = addPosition(shapes.getSize(input, op.getDim()));
        ScalarFacts facts = analyzeElement(input, anywhere);
        return facts.number && getConstant(*facts.number) == 0 ? facts
                                                               : ScalarFacts();
      })
      .Default([](Operation *) { return ScalarFacts(); });
}

AffineExpr IndexAnalysis::findRange(Value tensor) {
  ScalarFacts facts = analyzeElement(tensor, addPositions(tensor));
  const IndexVariable *variable =
      facts.number ? getOnlyVariable(*facts.number) : nullptr;
  return variable ? variable->size : nullptr;
}

/// The range of a tensor whose elements the analysis cannot follow one by one.
AffineExpr IndexAnalysis::deriveRange(Value tensor) {
  Operation *op = tensor.getDefiningOp();
  if (auto topK = dyn_cast_or_null<compute::TopKOp>(op)) {
    Value input = topK.getInputs().front();
    if (tensor == topK.getResult(0))
      return findRange(input);
    AffineExpr size = shapes.getSize(input, topK.getDim());
    return Shapes::dependsOnlyOnSizes(size) ? size : nullptr;
  }
  if (auto scatter = dyn_cast_or_null<compute::ScatterOp>(op)) {
    // As many distinct indices as there are elements overwrite all of them.
    Value updates = scatter.getInputs()[1];
    bool overwritesAll =
        scatter.getUnique() && !scatter.getAccumulate() &&
        shapes.areEqual(shapes.getSize(updates, scatter.getDim()),
                        shapes.getSize(tensor, scatter.getDim()));
    return overwritesAll ? findRange(updates) : nullptr;
  }
  return isa_and_present<tensor::ExpandShapeOp, tensor::CollapseShapeOp>(op)
             ? findRange(op->getOperand(0))
             : nullptr;
}

ScalarFacts IndexAnalysis::analyzeElement(Value tensor, Indices indices) {
  auto type = cast<RankedTensorType>(tensor.getType());
  if (type.getEncoding() && !isPlaced(type))
    return {};
  for (auto [index, size] : llvm::zip_equal(indices, shapes.getShape(tensor))) {
    if (!Shapes::dependsOnlyOnSizes(size) || size == 0)
      return {};
    if (size == 1)
      index = constant(0);
  }
  auto isSame = [&](const LinearExpr &a, const LinearExpr &b) {
    return areEqual(a, b);
  };
  for (const auto &[at, facts] : known[tensor])
    if (llvm::equal(at, indices, isSame))
      return facts;

  steps = depth == 0 ? 0 : steps + 1;
  llvm::SaveAndRestore deeper(depth, depth + 1);
  ScalarFacts facts;
  if (auto result = dyn_cast<OpResult>(tensor);
      result && depth < maxDepth && steps < maxSteps)
    facts = analyzeResult(result, indices);

  Type element = type.getElementType();
  if (element.isInteger(1)) {
    if (facts.cases.empty())
      facts = describeAnyValue(element);
    std::optional<LinearExpr> bit;
    for (auto &[value, condition] : facts.cases) {
      if (condition)
        continue;
      if (!bit)
        bit = addVariable({shapes.constant(2), tensor, indices});
      bool isTrue = cast<BoolAttr>(value).getValue();
      condition = Condition{isTrue ? *bit + -1 : *bit * -1};
    }
  } else if (!facts.number && element.isSignlessInteger() &&
             element.getIntOrFloatBitWidth() <= 64) {
    bool mayRecurse = depth < maxDepth && steps < maxSteps;
    facts.number = addVariable(
        {mayRecurse ? deriveRange(tensor) : nullptr, tensor, indices});
  }
  known[tensor].emplace_back(indices, facts);
  return facts;
}

void IndexAnalysis::removeNeedlessChecks() {
  for (Operation *each : llvm::to_vector(analyzedBodies)) {
    auto op = cast<linalg::LinalgOp>(each);
    if (llvm::none_of(*op.getBlock(),
                      llvm::IsaPred<cf::AssertOp, arith::SelectOp>))
      continue;
    Indices positions = addPositions(op->getResult(0)), loops;
    AffineMap toLoops = mapResultToLoops(op);
    for (unsigned loop : llvm::seq(toLoops.getNumResults()))
      loops.push_back(positions[toLoops.getDimPosition(loop)]);
    Scalars scalars = analyzeBody(op, loops);
    auto getTruth = [&](Value condition) -> std::optional<bool> {
      TypedAttr value = getOnlyValue(lookUp(condition, scalars));
      return value ? std::optional(cast<BoolAttr>(value).getValue())
                   : std::nullopt;
    };
    for (Operation &inner :
         llvm::make_early_inc_range(llvm::reverse(*op.getBlock()))) {
      if (auto select = dyn_cast<arith::SelectOp>(inner))
        if (std::optional<bool> truth = getTruth(select.getCondition()))
          select.replaceAllUsesWith(select.getOperand(*truth ? 1 : 2));
      auto assertion = dyn_cast<cf::AssertOp>(inner);
      if (assertion ? getTruth(assertion.getArg()) == true
                    : isOpTriviallyDead(&inner))
        inner.erase();
    }
  }
}
