//===- Candidates.cpp - The layouts that are worth trying -----------------===//

#include "AutoPlan/Candidates.h"

#include "Graph.h"
#include "Rules/FiniteFactors.h"

using namespace mlir;
using namespace mlir::dtensor;

/// A larger `outer` cuts through heads or tokens, and scatters a shard.
static constexpr int64_t mostOuter = 8;
static constexpr size_t mostForms = 4;

Axes dtensor::getSplittingAxes(MeshAttr mesh) {
  Axes axes;
  for (auto [axis, ranks] : llvm::enumerate(mesh.getShape()))
    if (ranks > 1)
      axes.push_back(axis);
  return axes;
}

/// Null if a tensor of `type` cannot have `layout`.
static RankedTensorType place(RankedTensorType type, MeshAttr mesh,
                              const Layout &layout) {
  if (explainMisfit(layout.toPlacements(), type.getShape(),
                    type.getElementType()))
    return {};
  return getPlacedType(type, mesh, layout);
}

/// The value whose layout an operand shares: a destination has its result's.
static Value getTensor(Operation *op, const ShardingRule::Operand &operand) {
  return operand.tiedResult ? op->getResult(*operand.tiedResult)
                            : operand.use->get();
}

Candidates::Candidates(MeshAttr mesh, const OpRules &rules) : mesh(mesh) {
  Axes all = getSplittingAxes(mesh);
  SmallVector<Axes> probes = {all};
  if (all.size() > 1)
    for (unsigned axis : all)
      probes.push_back({axis});

  SetVector<Operation *> pending;
  for (const auto &[op, rule] : llvm::reverse(rules))
    forEachTensor(op, rule, [&](Value, const ShardingRule::Dims &dims) {
      if (llvm::any_of(dims, [](const auto &dim) { return dim.size() > 1; }))
        pending.insert(op);
    });
  while (!pending.empty() && !all.empty()) {
    Operation *op = pending.pop_back_val();
    for (const Axes &axes : probes) {
      for (Value tensor : findForms(op, rules.find(op)->second, axes)) {
        SmallVector<Operation *> around(tensor.getUsers());
        around.push_back(tensor.getDefiningOp());
        for (Operation *other : around)
          if (rules.contains(other))
            pending.insert(other);
      }
    }
  }
}

SmallVector<Candidates::Form> Candidates::getForms(Value tensor,
                                                   unsigned dim) const {
  SmallVector<Form> smallest = {{1, 1}};
  if (auto found = forms.find({tensor, dim}); found != forms.end())
    llvm::append_range(smallest, found->second);
  smallest.truncate(std::min(smallest.size(), mostForms));
  return smallest;
}

SmallVector<Value> Candidates::findForms(Operation *op,
                                         const ShardingRule &rule,
                                         const Axes &axes) {
  SmallVector<OperandHint> hints;
  for (auto [index, operand] : llvm::enumerate(rule.operands)) {
    Value tensor = getTensor(op, operand);
    auto type = cast<RankedTensorType>(tensor.getType());
    for (unsigned dim : llvm::seq(type.getRank())) {
      for (auto [outer, unit] : getForms(tensor, dim)) {
        Layout layout = Layout::replicated(type.getRank(), mesh.getNumAxes());
        layout.dims[dim] = {axes, outer, unit};
        if (RankedTensorType placed = place(type, mesh, layout))
          hints.emplace_back(index, placed);
      }
    }
  }
  SmallVector<Value> changed;
  auto learn = [&](Value tensor, Type placed) {
    Layout layout = getLayout(placed);
    for (auto [dim, split] : llvm::enumerate(layout.dims))
      if (Form form = {split.outer, split.unit};
          form != Form(1, 1) && split.outer <= mostOuter &&
          forms[{tensor, dim}].insert(form).second)
        changed.push_back(tensor);
  };
  auto visit = [&](const OpSharding &sharding) {
    for (auto [operand, type] :
         llvm::zip_equal(rule.operands, sharding.operands))
      learn(getTensor(op, operand), type);
    for (auto [result, type] :
         llvm::zip_equal(op->getResults(), sharding.results))
      learn(result, type);
  };
  forEachSharding(op, rule, {}, visit, hints);
  return changed;
}

SetVector<RankedTensorType>
Candidates::getTypes(Value tensor, RankedTensorType current,
                     ArrayRef<unsigned> free) const {
  SmallVector<Layout> layouts = {getLayout(current)};
  for (unsigned axis : free) {
    Layout &base = layouts.front();
    base.partials[axis].reset();
    if (std::optional<unsigned> dim = base.dimOf(axis)) {
      llvm::erase(base.dims[*dim].axes, axis);
      if (base.dims[*dim].isWhole())
        base.dims[*dim] = {};
    }
  }
  for (unsigned axis : free) {
    for (const Layout &base : SmallVector<Layout>(layouts)) {
      for (auto [dim, size] : llvm::enumerate(current.getShape())) {
        for (auto [outer, unit] :
             size == 1 ? SmallVector<Form>() : getForms(tensor, dim)) {
          DimSplit &split = layouts.emplace_back(base).dims[dim];
          split.axes.insert(llvm::upper_bound(split.axes, axis), axis);
          split.outer = outer;
          split.unit = unit;
        }
      }
      if (isa<FloatType>(current.getElementType()))
        layouts.emplace_back(base).partials[axis] = Reduction::Sum;
    }
  }
  SetVector<RankedTensorType> types;
  for (const Layout &layout : layouts)
    if (RankedTensorType placed = place(current, mesh, layout))
      types.insert(placed);
  return types;
}

/// Whether two placed types do the same on each axis but those of `free`.
static bool agree(Type first, Type second, ArrayRef<unsigned> free) {
  ArrayRef<Placement> a = getLayoutAttr(first).getPlacements().getValue(),
                      b = getLayoutAttr(second).getPlacements().getValue();
  return llvm::all_of(llvm::seq(a.size()), [&](size_t axis) {
    return llvm::is_contained(free, axis) ||
           (a[axis].kind == b[axis].kind && a[axis].dim == b[axis].dim);
  });
}

SmallVector<OpSharding, 0>
Candidates::getShardings(Operation *op, const ShardingRule &rule,
                         const OpSharding &current,
                         ArrayRef<unsigned> free) const {
  SmallVector<OperandHint> hints;
  for (auto [index, operand, type] :
       llvm::enumerate(rule.operands, current.operands))
    for (Type hint : getTypes(getTensor(op, operand), type, free))
      hints.emplace_back(index, hint);

  SmallVector<OpSharding, 0> shardings = {current};
  auto agrees = [&](Type a, Type b) { return agree(a, b, free); };
  auto isPlain = [](Type placed) {
    return llvm::all_of(getLayoutAttr(placed).getPlacements().getValue(),
                        [](Placement each) { return each.outer <= mostOuter; });
  };
  auto visit = [&](OpSharding sharding) {
    sharding.parts = current.parts;
    if (llvm::equal(sharding.operands, current.operands, agrees) &&
        llvm::equal(sharding.results, current.results, agrees) &&
        llvm::all_of(sharding.operands, isPlain) &&
        llvm::all_of(sharding.results, isPlain) &&
        !llvm::is_contained(shardings, sharding) &&
        !mayChangeInfinities(op, rule, sharding))
      shardings.push_back(std::move(sharding));
  };
  forEachSharding(op, rule, {}, visit, hints);
  return shardings;
}
