//===- RepeatKeyHeads.cpp - A key head for each rank ----------------------===//

#include "Weights/RepeatKeyHeads.h"

#include "Graph.h"
#include "dtensor/Dialect/Compute/IR/LibraryOps.h"
#include "dtensor/Dialect/Utils/Elementwise.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace mlir::dtensor;

/// Attention's tensors are [batch, heads, tokens, width].
static constexpr unsigned headsDim = 1;

static int64_t getSize(Value tensor, int64_t dim) {
  return cast<ShapedType>(tensor.getType()).getDimSize(dim);
}

static RankedTensorType scale(Type type, unsigned dim, int64_t copies) {
  auto tensor = cast<RankedTensorType>(type);
  SmallVector<int64_t> shape(tensor.getShape());
  shape[dim] *= copies;
  return tensor.clone(shape);
}

namespace {
/// The tensors that have the key heads of one attention, and their ops. The
/// heads are always the outermost part of their dimension.
class KeyHeads {
public:
  KeyHeads(WeightGraph &graph, Operation *attention);

  /// How many copies of each head share the work best. It is 1 if the heads
  /// cannot be repeated, or need not be.
  int64_t chooseCopies();
  void repeat(int64_t copies, Repeats &repeats);

  SetVector<Operation *> ops;

private:
  void reach(Value value, unsigned dim);
  void take(OpOperand &use, unsigned dim);
  void cross(Operation *op, Value from, unsigned dim);
  void crossAttention(Operation *op);
  template <typename OpT>
  void crossReshape(OpT op, Value expanded, Value collapsed);
  void crossRule(Operation *op, Value from, unsigned dim);
  bool followTerms(Operation *op);
  bool isSplitAsPlanned();

  void repeatOperand(OpOperand &use, unsigned dim, int64_t copies,
                     Repeats &repeats);
  void resize(Operation *op, int64_t copies);
  RankedTensorType getStagingType(Value weight, unsigned dim);
  Value repeatWeight(Value weight, unsigned dim, int64_t copies,
                     Repeats &repeats);
  void sumCopies(OpOperand &result, int64_t copies, Repeats &repeats);

  WeightGraph &graph;
  int64_t numKeyHeads, numHeads;
  bool isValid = true;
  /// The results of `ops` that have the heads, with their dimension.
  llvm::MapVector<Value, unsigned> dims;
  /// The operands that have the heads, but that `ops` do not compute.
  llvm::MapVector<OpOperand *, unsigned> inputs;
  SmallVector<OpOperand *> results;
  /// The one factor of each op's rule that has the heads.
  DenseMap<Operation *, unsigned> factors;
  /// Each reshape's groups, once the heads are first in theirs.
  DenseMap<Operation *, SmallVector<ReassociationIndices>> groups;
  /// The tensors in which the copies of a head add up to its value.
  DenseSet<Value> terms;
  Axes axes;
  DenseMap<Value, Value> repeated;
};
} // namespace

//===----------------------------------------------------------------------===//
// Finding the tensors
//===----------------------------------------------------------------------===//

KeyHeads::KeyHeads(WeightGraph &graph, Operation *attention)
    : graph(graph), numKeyHeads(getSize(attention->getOperand(1), headsDim)),
      numHeads(getSize(attention->getOperand(0), headsDim)) {
  isValid = numKeyHeads > 0 && numHeads > numKeyHeads;
  if (isValid)
    crossAttention(attention);
  for (size_t next = 0; isValid && next < dims.size(); ++next) {
    auto [value, dim] = dims.begin()[static_cast<ptrdiff_t>(next)];
    cross(value.getDefiningOp(), value, dim);
    for (OpOperand &use : value.getUses()) {
      if (isa<func::ReturnOp>(use.getOwner()))
        results.push_back(&use);
      else
        cross(use.getOwner(), value, dim);
    }
  }
}

void KeyHeads::reach(Value value, unsigned dim) {
  isValid &= dims.insert({value, dim}).first->second == dim;
  if (isGlobal(value.getType()))
    isValid &=
        getSize(value, dim) > 0 && getSize(value, dim) % numKeyHeads == 0;
}

void KeyHeads::take(OpOperand &use, unsigned dim) {
  Value value = use.get();
  if (graph.isDerived(value) && !isa<BlockArgument>(value))
    return reach(value, dim);
  isValid &= inputs.insert({&use, dim}).first->second == dim &&
             getSize(value, dim) > 0 && getSize(value, dim) % numKeyHeads == 0;
  isValid &= !isa<tensor::ExtractSliceOp>(use.getOwner());
  // A tensor that has a single head, such as a rotary table, is broadcast.
  bool isBroadcast = getSize(value, dim) == 1 &&
                     isa<linalg::GenericOp>(use.getOwner()) &&
                     cast<linalg::GenericOp>(use.getOwner()).isDpsInput(&use);
  bool isWeight =
      graph.getWeights().contains(value) && !isPassThrough(use.getOwner());
  isValid &=
      isWeight || (isBroadcast && !graph.isDerived(value)) ||
      (isUnplaced(value.getType()) &&
       isa_and_present<tensor::EmptyOp, linalg::FillOp>(value.getDefiningOp()));
}

void KeyHeads::cross(Operation *op, Value from, unsigned dim) {
  if (op->getBlock() != &graph.function.front() || reinterpretsShards(op)) {
    isValid = false;
    return;
  }
  ops.insert(op);
  if (isPassThrough(op)) {
    take(op->getOpOperand(0), dim);
    reach(op->getResult(0), dim);
  } else if (compute::isAttention(op)) {
    crossAttention(op);
  } else if (auto expand = dyn_cast<tensor::ExpandShapeOp>(op)) {
    crossReshape(expand, expand.getResult(), expand.getSrc());
  } else if (auto collapse = dyn_cast<tensor::CollapseShapeOp>(op)) {
    crossReshape(collapse, collapse.getSrc(), collapse.getResult());
  } else {
    crossRule(op, from, dim);
  }
}

void KeyHeads::crossAttention(Operation *op) {
  ops.insert(op);
  isValid &= getSize(op->getOperand(0), headsDim) == numHeads &&
             getSize(op->getOperand(1), headsDim) == numKeyHeads &&
             llvm::all_of(op->getOpOperands(), [](OpOperand &operand) {
               return compute::getStorageMap(operand).isIdentity();
             });
  if (!isValid)
    return;
  for (unsigned index : {1, 2}) {
    take(op->getOpOperand(index), headsDim);
    if (auto backward = dyn_cast<compute::AttentionBackwardOp>(op)) {
      take(*backward.getDpsInitOperand(index), headsDim);
      reach(op->getResult(index), headsDim);
    }
  }
}

/// A single head is a dimension of size 1, which a reshape may have put at the
/// end of the group before: [tokens, 1], [width] becomes [tokens], [1, width].
template <typename OpT>
void KeyHeads::crossReshape(OpT op, Value expanded, Value collapsed) {
  auto its = llvm::to_vector(op.getReassociationIndices());
  auto isUnit = [&](int64_t dim) { return getSize(expanded, dim) == 1; };
  int64_t dim = 0;
  if (dims.contains(expanded)) {
    dim = dims[expanded];
  } else {
    const ReassociationIndices &group = its[dims[collapsed]];
    // Which of several dimensions is the single head shows from the other side.
    if (numKeyHeads == 1 && group.size() > 1)
      return;
    dim = numKeyHeads == 1 ? group.front() : *llvm::find_if_not(group, isUnit);
  }
  auto *group = llvm::find_if(
      its, [&](const auto &each) { return llvm::is_contained(each, dim); });
  if (group == its.end()) {
    isValid = false;
    return;
  }
  if (dim != group->front() && dim == group->back() && isUnit(dim) &&
      group + 1 != its.end()) {
    group->pop_back();
    ++group;
    group->insert(group->begin(), dim);
  }
  isValid &= llvm::all_of(llvm::seq(group->front(), dim), isUnit);
  auto position = static_cast<unsigned>(group - its.begin());
  bool expands = expanded == op.getResult();
  take(op.getSrcMutable(), expands ? position : dim);
  reach(op.getResult(), expands ? dim : position);
  groups[op].assign(its);
}

void KeyHeads::crossRule(Operation *op, Value from, unsigned dim) {
  const ShardingRule *rule = isa<linalg::LinalgOp, tensor::ExtractSliceOp,
                                 tensor::InsertSliceOp, tensor::ConcatOp>(op)
                                 ? graph.getRule(op)
                                 : nullptr;
  SmallVector<unsigned, 2> heads;
  if (rule)
    forEachTensor(op, *rule, [&](Value tensor, const ShardingRule::Dims &its) {
      if (tensor != from)
        return;
      isValid &= heads.empty() || heads == its[dim];
      heads = its[dim];
    });
  auto concat = dyn_cast<tensor::ConcatOp>(op);
  if (heads.size() != 1 || !rule->factors[heads.front()].canSplit ||
      (concat && concat.getDim() == dim)) {
    isValid = false;
    return;
  }
  isValid &=
      factors.try_emplace(op, heads.front()).first->second == heads.front();
  op->walk([&](linalg::IndexOp index) {
    isValid &= index.getDim() != heads.front();
  });
  auto findHeads = [&](const ShardingRule::Dims &its) {
    std::optional<unsigned> found;
    for (auto [each, list] : llvm::enumerate(its))
      if (llvm::is_contained(list, heads.front())) {
        isValid &= list.size() == 1;
        found = each;
      }
    return found;
  };
  for (const ShardingRule::Operand &operand : rule->operands)
    if (std::optional<unsigned> found = findHeads(operand.dims))
      take(*operand.use, *found);
  for (auto [value, result] : llvm::zip_equal(op->getResults(), rule->results))
    if (std::optional<unsigned> found = findHeads(result.dims))
      reach(value, *found);
    else
      isValid &= result.combiner == Reduction::Sum;
}

/// Marks the results of `op` that are terms. Returns whether `op` still
/// computes the same: it may sum terms over the heads, but not copies.
bool KeyHeads::followTerms(Operation *op) {
  auto isTerm = [&](Value value) { return terms.contains(value); };
  bool takesTerms = llvm::any_of(op->getOperands(), isTerm);
  if (compute::isAttention(op)) {
    if (isa<compute::AttentionBackwardOp>(op))
      terms.insert_range(op->getResults().drop_front());
    return !takesTerms &&
           llvm::all_of(op->getOpOperands(),
                        [&](OpOperand &use) {
                          return llvm::is_contained({1U, 2U},
                                                    use.getOperandNumber()) ||
                                 !dims.contains(use.get());
                        }) &&
           llvm::all_of(op->getResults(), [&](Value result) {
             return isTerm(result) || !dims.contains(result);
           });
  }
  if (isa<tensor::ExpandShapeOp, tensor::CollapseShapeOp>(op) &&
      !groups.contains(op))
    return false;
  auto hasHeads = [&](Value value) { return dims.contains(value); };
  if (!takesTerms)
    return llvm::all_of(op->getResults(), hasHeads);
  terms.insert_range(llvm::make_filter_range(op->getResults(), hasHeads));
  auto loops = dyn_cast<linalg::LinalgOp>(op);
  if (!loops)
    return llvm::all_of(op->getOperands(), [&](Value operand) {
      return !isa<TensorType>(operand.getType()) || isTerm(operand) ||
             isZeroFill(operand);
    });
  SmallVector<OpOperand *> uses;
  for (OpOperand &use : op->getOpOperands())
    if (isTerm(use.get()) || (loops.isDpsInit(&use) && isZeroFill(use.get())))
      uses.push_back(&use);
  return isLinearWithoutRounding(op, uses);
}

/// Whether the same mesh axes split the heads of every weight and boundary.
/// Sets `axes` to those.
bool KeyHeads::isSplitAsPlanned() {
  auto isAlike = [&](Type placed, unsigned dim) {
    DimSplit split = getLayout(placed).dims[dim];
    if (axes.empty())
      axes = split.axes;
    return !split.isWhole() && split == DimSplit{axes};
  };
  for (auto [use, dim] : inputs)
    if (Type type = graph.getWeights().lookup(use->get()))
      if (!isAlike(type, dim))
        return false;
  return !axes.empty() && llvm::all_of(dims, [&](const auto &entry) {
    Type type = entry.first.getType();
    return !isPlaced(type) || (isPassThrough(entry.first.getDefiningOp()) &&
                               isAlike(type, entry.second));
  });
}

int64_t KeyHeads::chooseCopies() {
  if (!isValid || !isSplitAsPlanned())
    return 1;
  int64_t ranks = groupSize(graph.mesh.getShape(), axes);
  if (numKeyHeads >= ranks)
    return 1;
  auto sorted = llvm::to_vector(ops);
  llvm::sort(sorted, [](Operation *lhs, Operation *rhs) {
    return lhs->isBeforeInBlock(rhs);
  });
  if (!llvm::all_of(sorted, [&](Operation *op) { return followTerms(op); }))
    return 1;
  for (OpOperand *result : results) {
    std::optional<unsigned> index = getIndex(graph.function.getResultAttr(
        result->getOperandNumber(), attr_names::gradientOf));
    if (!index || !terms.contains(result->get()) ||
        !isUnplaced(result->get().getType()) ||
        !isa<FloatType>(getElementTypeOrSelf(result->get())) ||
        !graph.getWeights().contains(graph.function.getArgument(*index)))
      return 1;
  }

  // The fullest rank has this many key heads and query heads.
  int64_t group = numHeads / numKeyHeads, best = group;
  auto countHeld = [&](int64_t copies) {
    return llvm::divideCeilSigned(numKeyHeads * copies, ranks) *
           (1 + group / copies);
  };
  for (int64_t copies = std::min(group, ranks); copies > 1; --copies)
    if (group % copies == 0 && countHeld(copies) <= countHeld(best))
      best = copies;
  return best;
}

//===----------------------------------------------------------------------===//
// Rewriting
//===----------------------------------------------------------------------===//

/// A layout of `weight` in which each rank has all of dimension `dim`, so that
/// it can repeat or sum the heads alone. Another dimension is split if one can
/// be.
RankedTensorType KeyHeads::getStagingType(Value weight, unsigned dim) {
  RankedTensorType type = graph.getWeights().lookup(weight);
  Layout layout = getLayout(type);
  DimSplit split = {layout.dims[dim].axes};
  auto *whole = llvm::find_if(layout.dims, std::mem_fn(&DimSplit::isWhole));
  if (whole != layout.dims.end())
    *whole = split;
  layout.dims[dim] = {};
  return getPlacedType(type, graph.mesh, layout);
}

namespace {
/// Views dimension `dim` of a weight as [heads, width], and that of the
/// repeated weight as [heads, copies, width].
struct HeadViews {
  HeadViews(Type weight, unsigned dim, int64_t heads, int64_t copies)
      : single(getPlainType(weight)) {
    SmallVector<int64_t> shape(single.getShape());
    shape[dim] /= heads;
    shape.insert(shape.begin() + dim, heads);
    single = single.clone(shape);
    shape.insert(shape.begin() + dim + 1, copies);
    repeated = single.clone(shape);
    for (int64_t each : llvm::seq(single.getRank() - 1)) {
      int64_t after = each > dim;
      singleGroups.push_back({each + after});
      repeatedGroups.push_back({each + 2 * after});
    }
    singleGroups[dim].push_back(dim + 1);
    repeatedGroups[dim].append({dim + 1, dim + 2});
  }

  RankedTensorType single, repeated;
  SmallVector<ReassociationIndices> singleGroups, repeatedGroups;
};
} // namespace

Value KeyHeads::repeatWeight(Value weight, unsigned dim, int64_t copies,
                             Repeats &repeats) {
  constexpr StringLiteral purpose = "whose key heads are repeated";
  auto b = ImplicitLocOpBuilder::atBlockBegin(weight.getLoc(),
                                              &graph.function.front());
  // The weights stay in the order in which they are needed.
  if (!repeats.weights.empty())
    b.setInsertionPointAfter(repeats.weights.back()->getNextNode());
  HeadViews views(weight.getType(), dim, numKeyHeads, copies);
  Value staged =
      moveWeight(b, weight, weight, getStagingType(weight, dim), purpose);
  Value heads = tensor::ExpandShapeOp::create(
      b, views.single, hideLayout(b, staged), views.singleGroups);
  Value empty = tensor::EmptyOp::create(b, views.repeated, ValueRange());
  Value all =
      linalg::BroadcastOp::create(b, heads, empty, ArrayRef<int64_t>(dim + 1))
          ->getResult(0);
  repeats.weights.push_back(moveWeight(
      b, weight, tensor::CollapseShapeOp::create(b, all, views.repeatedGroups),
      scale(graph.getWeights().lookup(weight), dim, copies), purpose));
  return hideLayout(b, repeats.weights.back());
}

void KeyHeads::sumCopies(OpOperand &result, int64_t copies, Repeats &repeats) {
  Value weight =
      graph.function.getArgument(*getIndex(graph.function.getResultAttr(
          result.getOperandNumber(), attr_names::gradientOf)));
  unsigned dim = dims[result.get()];
  ImplicitLocOpBuilder b(result.get().getLoc(), result.getOwner());
  HeadViews views(weight.getType(), dim, numKeyHeads, copies);
  repeats.gradients.push_back(moveWeight(
      b, weight, result.get(), scale(getStagingType(weight, dim), dim, copies),
      "whose gradient is summed over the copies of each key head"));
  Value all = tensor::ExpandShapeOp::create(
      b, views.repeated, hideLayout(b, repeats.gradients.back()),
      views.repeatedGroups);

  Type element = views.single.getElementType();
  Type wide = compute::getWideType(element);
  Value zero = arith::ConstantOp::create(b, b.getZeroAttr(wide));
  Value empty = tensor::EmptyOp::create(b, views.single.getShape(), wide);
  auto add = [&](OpBuilder &body, Location loc, ValueRange elements) {
    Value term = wide == element
                     ? elements[0]
                     : arith::ExtFOp::create(body, loc, wide, elements[0]);
    Value total = arith::AddFOp::create(body, loc, elements[1], term);
    linalg::YieldOp::create(body, loc, total);
  };
  Value sum = linalg::ReduceOp::create(
                  b, all, linalg::FillOp::create(b, zero, empty).result(),
                  ArrayRef<int64_t>(dim + 1), add)
                  .getResult(0);
  if (wide != element)
    sum = buildElementwise(
              b, sum, tensor::EmptyOp::create(b, views.single, ValueRange()),
              [&](ImplicitLocOpBuilder &body, ValueRange elements) -> Value {
                return arith::TruncFOp::create(body, element, elements[0]);
              })
              .getResult(0);
  result.set(tensor::CollapseShapeOp::create(b, sum, views.singleGroups));
}

void KeyHeads::repeatOperand(OpOperand &use, unsigned dim, int64_t copies,
                             Repeats &repeats) {
  Value value = use.get();
  OpBuilder builder(use.getOwner());
  if (graph.getWeights().contains(value)) {
    if (!repeated.contains(value))
      repeated[value] = repeatWeight(value, dim, copies, repeats);
    use.set(repeated[value]);
  } else if (isUnplaced(value.getType()) &&
             isa_and_present<tensor::EmptyOp, linalg::FillOp>(
                 value.getDefiningOp())) {
    auto shape = graph.shapes.buildShape(builder, value.getLoc(), value);
    shape[dim] = builder.getIndexAttr(getSize(value, dim) * copies);
    Value remade = tensor::EmptyOp::create(builder, value.getLoc(), shape,
                                           getElementTypeOrSelf(value));
    if (auto fill = value.getDefiningOp<linalg::FillOp>())
      remade =
          linalg::FillOp::create(builder, value.getLoc(), fill.value(), remade)
              .result();
    use.set(remade);
  } else {
    auto generic = cast<linalg::GenericOp>(use.getOwner());
    SmallVector<AffineMap> maps = generic.getIndexingMapsArray();
    AffineMap &map = maps[use.getOperandNumber()];
    map =
        map.dropResult(dim).insertResult(builder.getAffineConstantExpr(0), dim);
    generic.setIndexingMapsAttr(builder.getAffineMapArrayAttr(maps));
  }
}

/// Changes the sizes that `op` states in its attributes.
void KeyHeads::resize(Operation *op, int64_t copies) {
  auto grow = [&](ArrayRef<int64_t> sizes) {
    SmallVector<int64_t> grown(sizes);
    grown[dims.lookup(isa<tensor::ExtractSliceOp>(op) ? op->getOperand(0)
                                                      : op->getResult(0))] *=
        copies;
    return grown;
  };
  Builder builder(op);
  TypeSwitch<Operation *>(op)
      .Case<tensor::ExtractSliceOp, tensor::InsertSliceOp>([&](auto slice) {
        slice.setStaticSizes(grow(slice.getStaticSizes()));
      })
      .Case<tensor::ExpandShapeOp, tensor::CollapseShapeOp>([&](auto reshape) {
        reshape.setReassociationAttr(
            getReassociationIndicesAttribute(builder, groups[op]));
      });
  if (auto expand = dyn_cast<tensor::ExpandShapeOp>(op))
    expand.setStaticOutputShape(grow(expand.getStaticOutputShape()));
}

void KeyHeads::repeat(int64_t copies, Repeats &repeats) {
  for (auto [use, dim] : inputs)
    repeatOperand(*use, dim, copies, repeats);
  for (Operation *op : ops)
    resize(op, copies);
  for (auto [value, dim] : dims)
    if (isGlobal(value.getType()))
      setGlobalType(value, scale(value.getType(), dim, copies));
  for (OpOperand *result : results)
    sumCopies(*result, copies, repeats);
}

Repeats dtensor::repeatKeyHeads(func::FuncOp function) {
  // All is decided first, since the graph's rules and shapes are those of the
  // function as it was.
  WeightGraph graph(function);
  std::vector<std::pair<KeyHeads, int64_t>> found;
  DenseSet<Operation *> seen;
  for (auto attention : function.getOps<compute::AttentionOp>()) {
    if (seen.contains(attention))
      continue;
    KeyHeads heads(graph, attention);
    int64_t copies = heads.chooseCopies();
    if (copies == 1 || llvm::any_of(heads.ops, [&](Operation *op) {
          return seen.contains(op);
        }))
      continue;
    seen.insert_range(heads.ops);
    found.emplace_back(std::move(heads), copies);
  }
  Repeats repeats;
  for (auto &[heads, copies] : found)
    heads.repeat(copies, repeats);
  return repeats;
}
