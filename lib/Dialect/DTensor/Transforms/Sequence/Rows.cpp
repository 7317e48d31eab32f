//===- Rows.cpp - Ops that treat rows independently -----------------------===//

#include "Sequence/Rows.h"

#include "Autodiff/Recomputation.h"
#include "Loss/Head.h"
#include "Rules/Resharding.h"
#include "Rules/Rules.h"
#include "dtensor/Dialect/Utils/Generics.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

using namespace mlir;
using namespace mlir::dtensor;
using linalg::LinalgOp;

static ArrayRef<int64_t> getShape(Value tensor) {
  return cast<ShapedType>(tensor.getType()).getShape();
}

//===----------------------------------------------------------------------===//
// Matching
//===----------------------------------------------------------------------===//

std::optional<Rows> Rows::of(Value tensor, unsigned rank, Shapes &shapes) {
  Layout layout = getLayout(tensor.getType());
  MeshShape mesh = getLayoutAttr(tensor.getType()).getMesh().getShape();
  Rows rows = {shapes.constant(1), 1, {}};
  bool isEvenSoFar = true;
  for (unsigned dim : llvm::seq(rank)) {
    int64_t size = getShape(tensor)[dim];
    const DimSplit &split = layout.dims[dim];
    if (size == 1 && split.isWhole())
      continue;
    // Only the outermost dimension may be split, and evenly unless it is alone.
    if (size == 0 || size == 1 || !isEvenSoFar || split.outer != 1 ||
        split.unit != 1 || (rows.size != 1 && !split.isWhole()))
      return std::nullopt;
    if (!split.isWhole()) {
      rows.split = split;
      isEvenSoFar = isEven(split, size, mesh);
    }
    rows.count = rows.count * shapes.getSize(tensor, dim);
    rows.size = ShapedType::isDynamicShape({rows.size, size})
                    ? ShapedType::kDynamic
                    : rows.size * size;
  }
  return rows.size == 1 ? std::nullopt : std::optional(rows);
}

unsigned Rows::getRank(Value tensor, Shapes &shapes) const {
  if (!isPlaced(tensor.getType()))
    return 0;
  for (unsigned rank :
       llvm::seq_inclusive<unsigned>(1, getShape(tensor).size()))
    if (std::optional<Rows> its = of(tensor, rank, shapes);
        its && its->size == size && its->split == split &&
        shapes.areEqual(its->count, count))
      return rank;
  return 0;
}

/// The loops that index the rows of `operand`, outermost first. There are none
/// unless it has the rows, and those loops index nothing else of it.
static SmallVector<unsigned> findRowLoops(LinalgOp op, OpOperand &operand,
                                          const Rows &rows, Shapes &shapes) {
  AffineMap map = op.getMatchingIndexingMap(&operand);
  SmallVector<unsigned> loops;
  for (unsigned dim : llvm::seq(rows.getRank(operand.get(), shapes))) {
    AffineExpr index = map.getResult(dim);
    auto loop = dyn_cast<AffineDimExpr>(index);
    if (getShape(operand.get())[dim] == 1 && (loop || index == 0))
      continue;
    if (!loop || map.dropResult(dim).isFunctionOfDim(loop.getPosition()))
      return {};
    loops.push_back(loop.getPosition());
  }
  return loops;
}

static std::optional<RowOp> matchLoops(LinalgOp op, Value known,
                                       const Rows &rows, Shapes &shapes) {
  std::optional<ShardingRule> rule = getShardingRule(op, shapes);
  // An op that checks indices must fail on all ranks or on none.
  if (!rule || !isMemoryEffectFree(op))
    return std::nullopt;
  RowOp found;
  for (OpOperand &operand : op->getOpOperands())
    if (found.loops.empty() &&
        known == (op.isDpsInit(&operand) ? op.getTiedOpResult(&operand)
                                         : operand.get()))
      found.loops = findRowLoops(op, operand, rows, shapes);
  SmallVector<utils::IteratorType> kinds = op.getIteratorTypesArray();
  if (found.loops.empty() || llvm::any_of(found.loops, [&](unsigned loop) {
        return !rule->factors[loop].canSplit ||
               kinds[loop] != kinds[found.loops.front()];
      }))
    return std::nullopt;

  for (const ShardingRule::Operand &operand : rule->operands) {
    bool meetsRows = llvm::any_of(operand.dims, [&](ArrayRef<unsigned> dim) {
      return !dim.empty() && llvm::is_contained(found.loops, dim.front());
    });
    if (meetsRows) {
      if (operand.use->getOwner() != op ||
          findRowLoops(op, *operand.use, rows, shapes) != found.loops)
        return std::nullopt;
      found.operands.push_back(operand.use);
    } else if (operand.tiedResult) {
      Layout layout = getLayout(operand.use->get().getType());
      if (rule->results[*operand.tiedResult].combiner != Reduction::Sum ||
          llvm::any_of(layout.partials, [](auto kind) {
            return kind.value_or(Reduction::Sum) != Reduction::Sum;
          }))
        return std::nullopt;
    }
  }
  return found;
}

/// How many of the groups of `reshape` hold the rows, or 0 if a group has both
/// rows and columns.
template <typename OpT>
static unsigned countRowGroups(OpT reshape, const Rows &rows, Shapes &shapes) {
  Value collapsed = reshape.getSrc(), expanded = reshape.getResult();
  if (std::is_same_v<OpT, tensor::CollapseShapeOp>)
    std::swap(collapsed, expanded);
  unsigned groups = rows.getRank(collapsed, shapes);
  unsigned rank = rows.getRank(expanded, shapes);
  if (groups == 0 || rank == 0)
    return 0;
  int64_t end = reshape.getReassociationIndices()[groups - 1].back() + 1;
  return rank <= end && llvm::all_of(getShape(expanded).slice(rank, end - rank),
                                     [](int64_t size) { return size == 1; })
             ? groups
             : 0;
}

std::optional<RowOp> RowOp::match(Operation *op, Value known, const Rows &rows,
                                  Shapes &shapes) {
  if (isPinned(op) || op->hasAttr(savesInputAttrName) ||
      op->hasAttr(chunksAttrName) || isa<linalg::FillOp>(op))
    return std::nullopt;
  if (auto loops = dyn_cast<LinalgOp>(op))
    return matchLoops(loops, known, rows, shapes);
  bool keepsRows = false;
  if (auto collapse = dyn_cast<tensor::CollapseShapeOp>(op))
    keepsRows = countRowGroups(collapse, rows, shapes) > 0;
  else if (auto expand = dyn_cast<tensor::ExpandShapeOp>(op))
    keepsRows = countRowGroups(expand, rows, shapes) > 0;
  else if (auto redistribute = dyn_cast<RedistributeOp>(op))
    keepsRows = rows.getRank(redistribute.getInput(), shapes) > 0 &&
                rows.getRank(redistribute, shapes) > 0;
  if (!keepsRows)
    return std::nullopt;
  return RowOp{{&op->getOpOperand(0)}};
}

bool RowOp::keepsRows(OpResult result) const {
  auto op = dyn_cast<LinalgOp>(result.getOwner());
  return !op || llvm::is_contained(
                    operands, op.getDpsInitOperand(result.getResultNumber()));
}

//===----------------------------------------------------------------------===//
// Rewriting
//===----------------------------------------------------------------------===//

namespace {
/// Builds the new ops in one walk, each in front of the op that it replaces or
/// that first needs it.
class Flattener {
public:
  Flattener(Block &body, const Rows &rows, unsigned axis, Shapes &shapes)
      : rows(rows), axis(axis), shapes(shapes),
        mesh(getEnclosingMesh(body.getParentOp())),
        b(body.getParentOp()->getLoc(), body.getParentOp()) {}

  void visit(Operation *op, const RowOp *match);

private:
  RankedTensorType getFlatType(Value tensor, bool isSharded);
  SmallVector<OpFoldResult> buildFlatShape(Value tensor);
  SmallVector<ReassociationIndices> getRowGroups(Value tensor);
  Value redistribute(Value tensor, Type type, StringRef reason = {});
  Value buildEmpty(Value like, bool isSharded);
  /// Return `tensor` with flat rows, and as it was.
  Value getFlat(Value tensor, bool isSharded);
  Value getWhole(Value tensor);
  template <typename OpT>
  void flattenReshape(OpT op, bool isSharded);
  void flattenLoops(LinalgOp op, const RowOp &match);
  Value buildOperand(LinalgOp op, OpOperand &operand, const RowOp &match);
  void renumberIndices(LinalgOp from, linalg::GenericOp to,
                       ArrayRef<unsigned> loops, ArrayRef<AffineExpr> renamed);

  const Rows &rows;
  unsigned axis;
  Shapes &shapes;
  MeshAttr mesh;
  ImplicitLocOpBuilder b;
  /// The flat form of each tensor that has one, and for the results of replaced
  /// ops also the form that they had. That is null until it is needed.
  DenseMap<Value, Value> flats, wholes;
  DenseMap<std::pair<Value, Type>, Value> redistributed;
};
} // namespace

RankedTensorType Flattener::getFlatType(Value tensor, bool isSharded) {
  unsigned rank = rows.getRank(tensor, shapes);
  SmallVector<int64_t> shape(getShape(tensor).drop_front(rank - 1));
  shape.front() = rows.size;
  Layout layout = getLayout(tensor.getType());
  layout.dims.erase(layout.dims.begin(), layout.dims.begin() + rank - 1);
  layout.dims.front() = rows.split;
  if (isSharded)
    layout.dims.front().axes.push_back(axis);
  return getPlacedType(
      RankedTensorType::get(shape, getElementTypeOrSelf(tensor)), mesh, layout);
}

SmallVector<OpFoldResult> Flattener::buildFlatShape(Value tensor) {
  SmallVector<AffineExpr> shape = shapes.getShape(tensor);
  shape.erase(shape.begin(), shape.begin() + rows.getRank(tensor, shapes) - 1);
  shape.front() = rows.count;
  return SizeBuilder(b, b.getLoc(), shapes)
      .build(getFlatType(tensor, /*isSharded=*/false), shape);
}

SmallVector<ReassociationIndices> Flattener::getRowGroups(Value tensor) {
  int64_t rank = rows.getRank(tensor, shapes);
  SmallVector<ReassociationIndices> groups = {
      llvm::to_vector<2>(llvm::seq(rank))};
  for (int64_t dim : llvm::seq(rank, std::ssize(getShape(tensor))))
    groups.push_back({dim});
  return groups;
}

Value Flattener::redistribute(Value tensor, Type type, StringRef reason) {
  if (tensor.getType() == type)
    return tensor;
  Value &result = redistributed[{tensor, type}];
  if (!result)
    result = RedistributeOp::create(
        b, type, tensor, reason.empty() ? nullptr : b.getStringAttr(reason));
  return result;
}

Value Flattener::buildEmpty(Value like, bool isSharded) {
  return tensor::EmptyOp::create(
      b, getFlatType(like, isSharded),
      decomposeMixedValues(buildFlatShape(like)).second);
}

Value Flattener::getFlat(Value tensor, bool isSharded) {
  if (tensor.getDefiningOp<tensor::EmptyOp>())
    return buildEmpty(tensor, isSharded);
  if (auto fill = tensor.getDefiningOp<linalg::FillOp>())
    return linalg::FillOp::create(b, fill.value(),
                                  buildEmpty(tensor, isSharded))
        .result();
  if (!flats.contains(tensor)) {
    Value flat = getWhole(tensor);
    if (rows.getRank(tensor, shapes) > 1)
      flat = tensor::CollapseShapeOp::create(b, getFlatType(tensor, false),
                                             flat, getRowGroups(tensor));
    flats[tensor] = flat;
  }
  return redistribute(flats[tensor], getFlatType(tensor, isSharded),
                      isSharded ? "" : "sequence parallelism");
}

Value Flattener::getWhole(Value tensor) {
  if (!wholes.contains(tensor))
    return tensor;
  if (!wholes[tensor]) {
    Value whole = getFlat(tensor, /*isSharded=*/false);
    if (rows.getRank(tensor, shapes) > 1)
      whole = tensor::ExpandShapeOp::create(
          b, tensor.getType(), whole, getRowGroups(tensor),
          shapes.buildShape(b, b.getLoc(), tensor));
    wholes[tensor] = whole;
  }
  return wholes[tensor];
}

template <typename OpT>
void Flattener::flattenReshape(OpT op, bool isSharded) {
  constexpr bool expands = std::is_same_v<OpT, tensor::ExpandShapeOp>;
  Value flat = getFlat(op.getSrc(), isSharded), result = op.getResult();
  int64_t rank = rows.getRank(expands ? result : op.getSrc(), shapes);
  unsigned numRowGroups = countRowGroups(op, rows, shapes);
  SmallVector<ReassociationIndices> groups = {{0}};
  for (auto [index, group] : llvm::enumerate(op.getReassociationIndices())) {
    if (index >= numRowGroups)
      groups.emplace_back();
    for (int64_t dim : group)
      if (dim >= rank)
        groups.back().push_back(dim - rank + 1);
  }
  RankedTensorType type = getFlatType(result, isSharded);
  if (type == flat.getType())
    flats[result] = flat;
  else if constexpr (expands)
    flats[result] = OpT::create(b, type, flat, groups, buildFlatShape(result));
  else
    flats[result] = OpT::create(b, type, flat, groups);
}

Value Flattener::buildOperand(LinalgOp op, OpOperand &operand,
                              const RowOp &match) {
  Value value = operand.get();
  bool isInit = op.isDpsInit(&operand);
  if (llvm::is_contained(match.operands, &operand))
    return isInit && !op.payloadUsesValueFromOperand(&operand) &&
                   op.getMatchingIndexingMap(&operand).isPermutation()
               ? buildEmpty(value, match.isSharded)
               : getFlat(value, match.isSharded);
  value = getWhole(value);
  if (!isInit || !match.isSharded)
    return value;
  // Each rank sums its own rows, and only one of them starts from `value`.
  Layout layout = getLayout(value.getType());
  layout.partials[axis] = Reduction::Sum;
  RankedTensorType type = getPlacedType(value.getType(), mesh, layout);
  Value remade = rematerialize(b, value, type, shapes);
  return remade ? remade : redistribute(value, type);
}

/// Makes each `linalg.index` in `to` give what it gave in `from`, whose `loops`
/// were merged and whose other loops were `renamed`.
void Flattener::renumberIndices(LinalgOp from, linalg::GenericOp to,
                                ArrayRef<unsigned> loops,
                                ArrayRef<AffineExpr> renamed) {
  auto buildExtent = [&](unsigned loop) {
    auto [operand, dim] = getIndexedDim(from, loop);
    // A size of 0 runs no iteration, but its division may be hoisted.
    return SizeBuilder(OpBuilder(to), to.getLoc(), shapes)
        .build(shapes.max(shapes.getSize(operand, dim), shapes.constant(1)));
  };
  to.walk([&](linalg::IndexOp old) {
    if (old->getParentOfType<LinalgOp>() != to)
      return;
    ImplicitLocOpBuilder inner(old.getLoc(), old);
    auto loop = dyn_cast<AffineDimExpr>(renamed[old.getDim()]);
    Value index = loop ? linalg::IndexOp::create(inner, loop.getPosition())
                       : Value(arith::ConstantIndexOp::create(inner, 0));
    if (const auto *own = llvm::find(loops, old.getDim()); own != loops.end()) {
      for (unsigned later : llvm::make_range(own + 1, loops.end()))
        index = arith::DivUIOp::create(inner, index, buildExtent(later));
      if (own != loops.begin())
        index = arith::RemUIOp::create(inner, index, buildExtent(*own));
    }
    old.replaceAllUsesWith(index);
    shapes.erase(old);
  });
}

void Flattener::flattenLoops(LinalgOp op, const RowOp &match) {
  SmallVector<Value> operands;
  SmallVector<AffineMap> maps = op.getIndexingMapsArray();
  for (auto [operand, map] : llvm::zip_equal(op->getOpOperands(), maps)) {
    operands.push_back(buildOperand(op, operand, match));
    if (llvm::is_contained(match.operands, &operand))
      map = map.getMinorSubMap(map.getNumResults() -
                               rows.getRank(operand.get(), shapes) + 1)
                .dropResult(0)
                .insertResult(b.getAffineDimExpr(match.loops.front()), 0);
  }

  // The loops that no map uses any more were merged, or ran once.
  llvm::SmallBitVector unused = getUnusedDimsBitVector(maps);
  SmallVector<AffineExpr> renamed;
  SmallVector<utils::IteratorType> kinds;
  for (auto [loop, kind] : llvm::enumerate(op.getIteratorTypesArray())) {
    renamed.push_back(unused[loop] ? b.getAffineConstantExpr(0)
                                   : b.getAffineDimExpr(kinds.size()));
    if (!unused[loop])
      kinds.push_back(kind);
  }
  for (unsigned loop : match.loops)
    renamed[loop] = renamed[match.loops.front()];
  for (AffineMap &map : maps)
    map = map.replaceDimsAndSymbols(renamed, {}, kinds.size(), 0);

  ValueRange inits = ValueRange(operands).take_back(op.getNumDpsInits());
  auto flat = linalg::GenericOp::create(
      b, inits.getTypes(), ValueRange(operands).drop_back(inits.size()), inits,
      maps, kinds);
  flat.getRegion().takeBody(op->getRegion(0));
  renumberIndices(op, flat, match.loops, renamed);
  for (auto [old, result] :
       llvm::zip_equal(op->getResults(), flat.getResults())) {
    if (match.keepsRows(old))
      flats[old] = result;
    else
      wholes[old] =
          redistribute(result, old.getType(),
                       "a sum over all rows, in sequence parallelism");
  }
}

void Flattener::visit(Operation *op, const RowOp *match) {
  b.setInsertionPoint(op);
  b.setLoc(op->getLoc());
  op->walk([&](Operation *user) {
    if (user != op || !match)
      for (OpOperand &use : user->getOpOperands())
        if (wholes.contains(use.get()))
          use.set(getWhole(use.get()));
  });
  if (!match)
    return;
  if (auto loops = dyn_cast<LinalgOp>(op))
    flattenLoops(loops, *match);
  else if (auto collapse = dyn_cast<tensor::CollapseShapeOp>(op))
    flattenReshape(collapse, match->isSharded);
  else if (auto expand = dyn_cast<tensor::ExpandShapeOp>(op))
    flattenReshape(expand, match->isSharded);
  else if (auto reduction = dyn_cast<RedistributeOp>(op)) {
    Value flat = RedistributeOp::create(
        b, getFlatType(reduction, match->isSharded),
        getFlat(reduction.getInput(), /*isSharded=*/false),
        reduction.getReasonAttr());
    flats[reduction] = flat;
  }
  for (Value result : op->getResults())
    wholes.try_emplace(result);
}

void dtensor::flattenRows(Block &body, const RowOps &ops, const Rows &rows,
                          unsigned axis, Shapes &shapes) {
  Flattener flattener(body, rows, axis, shapes);
  for (Operation &op : body) {
    auto found = ops.find(&op);
    flattener.visit(&op, found == ops.end() ? nullptr : &found->second);
  }
  for (Operation &op : llvm::make_early_inc_range(llvm::reverse(body)))
    if (ops.contains(&op) ||
        (isa<tensor::EmptyOp, linalg::FillOp>(op) && op.use_empty()))
      shapes.erase(&op);
}
