//===- OnlineReduction.cpp - Reductions that need the row's maximum -------===//

#include "GPU/OnlineReduction.h"

#include "Codegen/LongSums.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlowOps.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;
using namespace mlir::dtensor;
using namespace mlir::arith;
using Sweep = RowNest::Sweep;
using Use = RowNest::Use;

static Value getOtherOperand(Operation *binary, Value operand) {
  return binary->getOperand(binary->getOperand(0) == operand ? 1 : 0);
}

/// Whether `value` is computed in `body` from nothing that varies there.
static bool isInvariant(Value value, Block *body) {
  auto isOutside = [&](Value each) { return each.getParentBlock() != body; };
  Operation *op = value.getDefiningOp();
  return isOutside(value) || (op && isa<ArithDialect>(op->getDialect()) &&
                              llvm::all_of(op->getOperands(), isOutside));
}

namespace {

/// Reads the bodies of all the sweeps as one expression for each column.
class Matcher {
public:
  explicit Matcher(const RowNest &rows);
  std::optional<OnlineReduction> match(const Sweep &first);

private:
  /// Follows an input with columns to the value that an earlier sweep yields.
  Value resolve(Value value) const;
  template <typename OpT>
  OpT getDefinition(Value value) const {
    return resolve(value).getDefiningOp<OpT>();
  }
  bool isAccess(Value value, size_t access) const {
    const Use *use = inputs.lookup(resolve(value));
    return use && use->access == access;
  }
  bool areSame(Value a, Value b);
  bool mayRead(Value value, size_t access) const;
  /// Whether a streamed `sweep` does more than to compute private columns.
  bool hasResults(const Sweep &sweep) const;
  /// Collects the scalars that `sweep` needs, and that are not known until
  /// `first` has ended.
  void findLateScalars(const Sweep &sweep, const Sweep &first,
                       SetVector<size_t> &late) const;
  /// Whether `term` is `exp(value - reference)`.
  bool isPower(Value term, Value value, size_t reference);
  /// Whether `condition` is `value == reference`, or for floats that or
  /// `value != value`.
  bool isHit(Value condition, Value value, size_t reference);

  const RowNest &rows;
  DenseMap<Value, const Use *> inputs;
  DenseMap<size_t, Value> yielded;
  DenseSet<std::pair<Value, Value>> same;
};

} // namespace

Matcher::Matcher(const RowNest &rows) : rows(rows) {
  for (const Sweep &sweep : rows.sweeps) {
    for (const Use &input : sweep.inputs)
      if (isa<BlockArgument>(input.value))
        inputs[input.value] = &input;
    for (auto [output, value] : llvm::zip_equal(
             sweep.outputs, sweep.body->getTerminator()->getOperands()))
      if (const RowNest::Role &role = rows.roles[output.access];
          role.nest && !role.isColumnSum)
        yielded[output.access] = value;
  }
}

Value Matcher::resolve(Value value) const {
  const Use *use = inputs.lookup(value);
  Value earlier = use ? yielded.lookup(use->access) : nullptr;
  return earlier ? resolve(earlier) : value;
}

bool Matcher::areSame(Value a, Value b) {
  a = resolve(a);
  b = resolve(b);
  if (a == b || same.contains({a, b}))
    return true;
  if (const Use *use = inputs.lookup(a))
    return isAccess(b, use->access);
  Operation *x = a.getDefiningOp(), *y = b.getDefiningOp();
  auto compare = [&](Value p, Value q) { return success(areSame(p, q)); };
  if (!x || !y || x->getNumResults() != 1 || x->getNumRegions() != 0 ||
      !isMemoryEffectFree(x) ||
      !OperationEquivalence::isEquivalentTo(
          x, y, compare, nullptr, OperationEquivalence::IgnoreLocations))
    return false;
  same.insert({a, b});
  return true;
}

bool Matcher::mayRead(Value value, size_t access) const {
  SetVector<Value> reached;
  reached.insert(resolve(value));
  for (size_t next = 0; next < reached.size(); ++next) {
    Operation *op = reached[next].getDefiningOp();
    if (isAccess(reached[next], access) || (op && op->getNumRegions() != 0))
      return true;
    for (Value operand : op ? ValueRange(op->getOperands()) : ValueRange())
      reached.insert(resolve(operand));
  }
  return false;
}

bool Matcher::hasResults(const Sweep &sweep) const {
  return sweep.nest && llvm::any_of(sweep.outputs, [&](const Use &output) {
           return output.combiner ||
                  rows.getRows().accesses[output.access].pointer;
         });
}

void Matcher::findLateScalars(const Sweep &sweep, const Sweep &first,
                              SetVector<size_t> &late) const {
  SetVector<const Sweep *> needed;
  needed.insert(&sweep);
  for (size_t next = 0; next < needed.size(); ++next) {
    for (const Use &input : needed[next]->inputs) {
      const RowNest::Role &role = rows.roles[input.access];
      const Sweep *writer = role.writer ? &rows.sweeps[*role.writer] : nullptr;
      if (writer && role.nest)
        needed.insert(writer);
      else if (writer && writer >= &first)
        late.insert(input.access);
    }
  }
}

bool Matcher::isPower(Value term, Value value, size_t reference) {
  auto power = getDefinition<math::ExpOp>(term);
  auto difference = power ? getDefinition<SubFOp>(power.getOperand()) : nullptr;
  return difference && isAccess(difference.getRhs(), reference) &&
         areSame(difference.getLhs(), value);
}

bool Matcher::isHit(Value condition, Value value, size_t reference) {
  auto compares = [&](auto op, auto predicate) {
    return op && op.getPredicate() == predicate && areSame(op.getLhs(), value);
  };
  if (auto equal = getDefinition<CmpIOp>(condition))
    return compares(equal, CmpIPredicate::eq) &&
           isAccess(equal.getRhs(), reference);
  auto either = getDefinition<OrIOp>(condition);
  if (!either)
    return false;
  auto equal = getDefinition<CmpFOp>(either.getLhs()),
       isNan = getDefinition<CmpFOp>(either.getRhs());
  return compares(equal, CmpFPredicate::OEQ) &&
         isAccess(equal.getRhs(), reference) &&
         compares(isNan, CmpFPredicate::UNE) && areSame(isNan.getRhs(), value);
}

std::optional<OnlineReduction> Matcher::match(const Sweep &first) {
  const Sweep *second =
      std::find_if(&first + 1, rows.sweeps.end(),
                   [&](const Sweep &sweep) { return hasResults(sweep); });
  if (second == rows.sweeps.end() || second->nest != first.nest ||
      first.getReduced().size() != 1 || second->getReduced().size() != 1)
    return std::nullopt;
  // What the second sweep computes against a provisional reference must not be
  // stored or checked.
  auto isStored = [&](const Use &output) {
    return !output.combiner && rows.getRows().accesses[output.access].pointer;
  };
  auto hasChecks = [](const Sweep &sweep) {
    return sweep.body
        ->walk([](cf::AssertOp) { return WalkResult::interrupt(); })
        .wasInterrupted();
  };
  SetVector<size_t> late;
  findLateScalars(*second, first, late);
  if (late.size() != 1 || llvm::any_of(second->outputs, isStored) ||
      std::any_of(&first + 1, second + 1, hasChecks))
    return std::nullopt;

  Use extremum = first.getReduced().front(),
      total = second->getReduced().front();
  Value value = getOtherOperand(extremum.combiner, extremum.value),
        term = getOtherOperand(total.combiner, total.value);
  size_t reference = late.front();
  if (isa<MaximumFOp>(extremum.combiner) && isa<AddFOp>(total.combiner) &&
      isa<Float32Type, Float64Type>(term.getType()) &&
      isPower(term, value, reference))
    return OnlineReduction{&first, second, reference, nullptr};

  auto select = getDefinition<SelectOp>(term);
  if (isa<MaximumFOp, MinimumFOp, MaxSIOp, MinSIOp>(extremum.combiner) &&
      isa<MinSIOp>(total.combiner) && reference == extremum.access && select &&
      isHit(select.getCondition(), value, reference) &&
      !mayRead(select.getTrueValue(), reference) &&
      isInvariant(select.getFalseValue(), select->getBlock()))
    return OnlineReduction{&first, second, reference, select.getFalseValue()};
  return std::nullopt;
}

SmallVector<OnlineReduction>
dtensor::findOnlineReductions(const RowNest &rows) {
  Matcher matcher(rows);
  SmallVector<OnlineReduction> found;
  for (const Sweep &sweep : rows.sweeps) {
    if (!found.empty() && found.back().second >= &sweep)
      continue;
    if (std::optional<OnlineReduction> online = matcher.match(sweep))
      found.push_back(*online);
  }
  return found;
}

Value OnlineReduction::getReference(CodeBuilder &builder, Value own) const {
  if (otherwise)
    return own;
  // An infinity less itself is NaN, even if the row's real reference is finite.
  Value isInfinite = CmpFOp::create(builder, CmpFPredicate::OEQ,
                                    math::AbsFOp::create(builder, own),
                                    builder.real(own.getType(), INFINITY));
  return builder.select(isInfinite, builder.zero(own.getType()), own);
}

Value OnlineReduction::rebase(CodeBuilder &builder, KernelContext &context,
                              Value total, Value own, Value target) const {
  if (!otherwise) {
    Value factor =
        math::ExpOp::create(builder, SubFOp::create(builder, own, target));
    return MulFOp::create(builder, total,
                          convertFloat(builder, factor, total.getType()));
  }
  BodyTranslator translator(builder, context);
  if (isa<linalg::GenericOp>(Value(otherwise).getParentBlock()->getParentOp()))
    translator.translate(otherwise.getDefiningOp());
  Value isHit =
      own.getType().isInteger()
          ? builder.equal(own, target)
          : builder.either(
                CmpFOp::create(builder, CmpFPredicate::OEQ, own, target),
                CmpFOp::create(builder, CmpFPredicate::UNE, own, own));
  return builder.select(isHit, total, translator.lookup(otherwise));
}
