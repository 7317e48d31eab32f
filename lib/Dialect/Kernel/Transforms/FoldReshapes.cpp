//===- FoldReshapes.cpp - Splitting loops instead of reshaping ------------===//
//
// A *cut* is a place where some dimension ends, given as the number of elements
// inside it. A 4x6 tensor has a cut at 6, and its reshape to 4x2x3 adds one at
// 3. Tensors that are reshapes of each other share their cuts, and a generic
// passes a cut on from one operand to the others that the same loop indexes.
// Once each loop is split at its cuts, the reshapes between generics only add
// or drop dimensions of size 1, which an indexing map can do.
//
// Upstream's fusion by expansion rebuilds an op for each reshape that reaches
// it, and refuses the constant indices with which we broadcast.
//
//===----------------------------------------------------------------------===//

#include "PassDetail.h"
#include "dtensor/Analysis/Shapes.h"
#include "dtensor/Dialect/Collective/IR/Collective.h"
#include "dtensor/Dialect/Utils/Generics.h"
#include "dtensor/Dialect/Utils/LocalSizes.h"
#include "mlir/Dialect/Arith/Utils/Utils.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_FOLDRESHAPESPASS
#include "dtensor/Dialect/Kernel/Transforms/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;
using linalg::GenericOp;

namespace {

/// A number of elements: a positive constant times some symbolic factors.
struct Extent {
  static Extent of(AffineExpr size) {
    if (auto constant = dyn_cast<AffineConstantExpr>(size))
      return {constant.getValue(), {}};
    if (size.getKind() != AffineExprKind::Mul)
      return {1, {size}};
    auto product = cast<AffineBinaryOpExpr>(size);
    return of(product.getLHS()) * of(product.getRHS());
  }

  Extent operator*(Extent other) const {
    other.scale *= scale;
    llvm::append_range(other.factors, factors);
    return other;
  }
  /// Returns nullopt unless `divisor` divides this for all sizes.
  std::optional<Extent> divide(const Extent &divisor) const {
    if (scale % divisor.scale != 0)
      return std::nullopt;
    Extent quotient{scale / divisor.scale, factors};
    for (AffineExpr factor : divisor.factors) {
      auto *found = llvm::find(quotient.factors, factor);
      if (found == quotient.factors.end())
        return std::nullopt;
      quotient.factors.erase(found);
    }
    return quotient;
  }
  bool isOne() const { return scale == 1 && factors.empty(); }

  int64_t scale = 1;
  SmallVector<AffineExpr, 1> factors;
};

/// Cuts from the innermost outwards. Each divides the next.
struct Cuts {
  /// Returns false if `cut` is there already, or does not fit with the others.
  bool add(const Extent &cut) {
    auto *next = llvm::find_if(
        all, [&](const Extent &other) { return !cut.divide(other); });
    if (cut.isOne() || (next != all.end() && !next->divide(cut)) ||
        (next != all.begin() && next[-1].divide(cut)))
      return false;
    all.insert(next, cut);
    return true;
  }

  SmallVector<Extent, 2> all;
};

/// The tensors that are reshapes of one tensor, and the generics that use them.
struct Family {
  Cuts cuts;
  SmallVector<GenericOp, 2> generics;
};

class ReshapeFolder {
public:
  explicit ReshapeFolder(func::FuncOp function)
      : function(function), shapes(function) {}

  void findCuts();
  void rewrite(GenericOp op);

private:
  /// Empty unless all sizes are positive multiples of the function's sizes.
  SmallVector<Extent> getExtents(Value tensor);
  /// Exchanges cuts between the loops of `op` and its operands. Adds the
  /// generics that must then be visited again to `pending`.
  void exchange(GenericOp op, SetVector<Operation *> &pending);
  /// The extents into which each loop of `op` splits, outermost first. A loop
  /// that stays whole has none.
  SmallVector<SmallVector<OpFoldResult>> buildSplits(GenericOp op);
  /// If the reshapes that make `tensor` only add or drop dimensions of size 1,
  /// replaces it by their source, and adjusts its `indices`.
  void skipReshapes(Value &tensor, SmallVector<AffineExpr> &indices);

  func::FuncOp function;
  Shapes shapes;
  DenseMap<Value, Family> families;
  DenseMap<Operation *, SmallVector<Cuts, 4>> loopCuts;
};

} // namespace

static Value stripReshapes(Value tensor) {
  while (isa_and_present<tensor::CollapseShapeOp, tensor::ExpandShapeOp>(
      tensor.getDefiningOp()))
    tensor = tensor.getDefiningOp()->getOperand(0);
  return tensor;
}

/// Whether each index of `op` is a loop or a constant.
static bool hasPlainMaps(GenericOp op) {
  return op.hasPureTensorSemantics() &&
         llvm::all_of(op.getIndexingMapsArray(), [](AffineMap map) {
           return llvm::all_of(
               map.getResults(),
               llvm::IsaPred<AffineDimExpr, AffineConstantExpr>);
         });
}

/// The tensor whose cuts `operand` shares: an input itself, and for an init the
/// result, because unrelated ops share their empty tensors and fills.
static Value getLinked(GenericOp op, OpOperand &operand) {
  return op.isDpsInit(&operand) ? op.getTiedOpResult(&operand) : operand.get();
}

SmallVector<Extent> ReshapeFolder::getExtents(Value tensor) {
  if (!isa<RankedTensorType>(tensor.getType()))
    return {};
  SmallVector<Extent> extents;
  for (AffineExpr size : shapes.getShape(tensor))
    if (extents.emplace_back(Extent::of(size)).scale <= 0 ||
        !Shapes::dependsOnlyOnSizes(size))
      return {};
  return extents;
}

void ReshapeFolder::exchange(GenericOp op, SetVector<Operation *> &pending) {
  SmallVector<Cuts, 4> &loops = loopCuts[op];
  loops.resize(op.getNumLoops());
  for (OpOperand &operand : op->getOpOperands()) {
    Value tensor = getLinked(op, operand);
    Family &family = families[stripReshapes(tensor)];
    AffineMap map = op.getMatchingIndexingMap(&operand);
    SmallVector<Extent> extents = getExtents(tensor);
    Extent inner;
    for (size_t dim : llvm::reverse(llvm::seq(extents.size()))) {
      Extent outer = inner * extents[dim];
      if (auto loop = dyn_cast<AffineDimExpr>(map.getResult(dim))) {
        Cuts &own = loops[loop.getPosition()];
        for (const Extent &cut : family.cuts.all)
          if (auto part = cut.divide(inner);
              part && outer.divide(cut) && !cut.divide(outer) && own.add(*part))
            pending.insert(op);
        for (const Extent &cut : own.all)
          if (family.cuts.add(inner * cut))
            pending.insert_range(family.generics);
      }
      inner = outer;
    }
  }
}

/// Whether `tensor` is made by inserting slices into an empty tensor, as a
/// collective's padding and the join of its chunks are.
static bool isAssembled(Value tensor) {
  auto insert = tensor.getDefiningOp<tensor::InsertSliceOp>();
  while (insert && insert.getDest().getDefiningOp<tensor::InsertSliceOp>())
    insert = insert.getDest().getDefiningOp<tensor::InsertSliceOp>();
  return insert && insert.getDest().getDefiningOp<tensor::EmptyOp>();
}

/// The matmuls whose sum `insert` pads, with the generics in between. They can
/// write into the padded tensor only if no reshape follows them.
static void findPaddedMatmuls(tensor::InsertSliceOp insert,
                              DenseSet<Operation *> &found) {
  SmallVector<Value> pending = {insert.getSource()};
  while (!pending.empty()) {
    auto op = pending.pop_back_val().getDefiningOp<GenericOp>();
    if (op && op->hasOneUse() && found.insert(op).second && !isMatmul(op))
      llvm::append_range(pending, op.getInputs());
  }
}

void ReshapeFolder::findCuts() {
  DenseSet<Operation *> unsplit;
  for (auto insert : function.getOps<tensor::InsertSliceOp>())
    if (isAssembled(insert))
      findPaddedMatmuls(insert, unsplit);
  SetVector<Operation *> pending;
  auto addOwnCuts = [&](Value tensor) {
    // Nothing fuses across a collective, so its stack of blocks is no reason to
    // split loops. That could part them from slices, as those of RoPE.
    if (tensor.getDefiningOp<collective::WaitOp>() || isAssembled(tensor) ||
        llvm::all_of(tensor.getUsers(),
                     llvm::IsaPred<collective::StartOpInterface>))
      return;
    Cuts &cuts = families[stripReshapes(tensor)].cuts;
    SmallVector<Extent> extents = getExtents(tensor);
    Extent inner;
    for (const Extent &extent : llvm::reverse(extents))
      cuts.add(inner = inner * extent);
  };
  for (Operation &next : function.front()) {
    if (isa<tensor::CollapseShapeOp, tensor::ExpandShapeOp>(next)) {
      addOwnCuts(next.getOperand(0));
      addOwnCuts(next.getResult(0));
    } else if (auto op = dyn_cast<GenericOp>(next); op && hasPlainMaps(op)) {
      loopCuts.try_emplace(op);
      if (unsplit.contains(op))
        continue;
      pending.insert(op);
      for (OpOperand &operand : op->getOpOperands())
        families[stripReshapes(getLinked(op, operand))].generics.push_back(op);
    }
  }
  while (!pending.empty())
    exchange(cast<GenericOp>(pending.pop_back_val()), pending);
}

SmallVector<SmallVector<OpFoldResult>>
ReshapeFolder::buildSplits(GenericOp op) {
  OpBuilder builder(op);
  SizeBuilder sizes(builder, op.getLoc(), shapes);
  SmallVector<SmallVector<OpFoldResult>> splits(op.getNumLoops());
  for (auto [loop, cuts] : llvm::enumerate(loopCuts.at(op))) {
    if (cuts.all.empty())
      continue;
    auto [operand, dim] = getIndexedDim(op, loop);
    // Each operand states the extent in its own way, so it may not divide.
    Extent outer = Extent::of(shapes.getSize(operand, dim));
    if (!outer.divide(cuts.all.back()) ||
        !Shapes::dependsOnlyOnSizes(shapes.getSize(operand, dim)))
      continue;
    SmallVector<Extent> inwards(llvm::reverse(cuts.all));
    inwards.emplace_back();
    for (const Extent &cut : inwards) {
      Extent part = std::exchange(outer, cut).divide(cut).value_or(Extent());
      AffineExpr size = llvm::accumulate(
          part.factors, shapes.constant(part.scale), std::multiplies<>());
      splits[loop].push_back(
          part.factors.empty() ? OpFoldResult(builder.getIndexAttr(part.scale))
                               : sizes.build(size));
    }
  }
  return splits;
}

void ReshapeFolder::skipReshapes(Value &tensor,
                                 SmallVector<AffineExpr> &indices) {
  Value source = stripReshapes(tensor);
  if (source == tensor)
    return;
  auto isOne = [](AffineExpr size) { return size == 1; };
  SmallVector<AffineExpr> shape = shapes.getShape(tensor), kept;
  size_t dim = 0;
  for (AffineExpr size : shapes.getShape(source)) {
    if (isOne(size) && (dim == shape.size() || !isOne(shape[dim]))) {
      kept.push_back(shapes.constant(0));
      continue;
    }
    while (dim < shape.size() && shape[dim] != size && isOne(shape[dim]))
      ++dim;
    if (dim == shape.size() || shape[dim] != size)
      return;
    kept.push_back(indices[dim++]);
  }
  if (llvm::all_of(ArrayRef(shape).drop_front(dim), isOne)) {
    tensor = source;
    indices = kept;
  }
}

/// Expands `tensor` to `sizes`. An empty tensor or a fill is made anew, so that
/// later passes still recognize it.
static Value expand(ImplicitLocOpBuilder &builder, Value tensor,
                    ArrayRef<OpFoldResult> sizes,
                    ArrayRef<ReassociationIndices> groups) {
  auto type = cast<RankedTensorType>(tensor.getType())
                  .clone(decomposeMixedValues(sizes).first);
  Value source = stripReshapes(tensor);
  auto fill = source.getDefiningOp<GenericOp>();
  Value scalar = fill ? getFillValue(fill) : nullptr;
  if (!scalar && !source.getDefiningOp<tensor::EmptyOp>())
    return tensor::ExpandShapeOp::create(builder, type, tensor, groups, sizes);
  Value empty = tensor::EmptyOp::create(builder, sizes, type.getElementType());
  return scalar ? buildFill(builder, scalar, empty) : empty;
}

void ReshapeFolder::rewrite(GenericOp op) {
  ImplicitLocOpBuilder builder(op.getLoc(), op);
  SmallVector<SmallVector<OpFoldResult>> splits = buildSplits(op);
  SmallVector<unsigned> firsts;
  SmallVector<utils::IteratorType> kinds;
  for (auto [split, kind] : llvm::zip(splits, op.getIteratorTypesArray())) {
    firsts.push_back(kinds.size());
    kinds.append(std::max<size_t>(split.size(), 1), kind);
  }

  SmallVector<Value> operands;
  SmallVector<AffineMap> maps;
  SmallVector<SmallVector<ReassociationIndices>> reassociations;
  for (OpOperand &operand : op->getOpOperands()) {
    Value tensor = operand.get();
    SmallVector<AffineExpr> indices;
    SmallVector<OpFoldResult> sizes;
    SmallVector<ReassociationIndices> &groups = reassociations.emplace_back();
    for (auto [dim, index] :
         llvm::enumerate(op.getMatchingIndexingMap(&operand).getResults())) {
      auto loop = dyn_cast<AffineDimExpr>(index);
      if (loop && !splits[loop.getPosition()].empty())
        llvm::append_range(sizes, splits[loop.getPosition()]);
      else
        sizes.push_back(tensor::getMixedSize(builder, op.getLoc(), tensor,
                                             static_cast<int64_t>(dim)));
      groups.push_back(
          llvm::to_vector<2>(llvm::seq<int64_t>(indices.size(), sizes.size())));
      for (unsigned part : llvm::seq<unsigned>(groups.back().size()))
        indices.push_back(
            loop ? builder.getAffineDimExpr(firsts[loop.getPosition()] + part)
                 : index);
    }
    if (indices.size() > groups.size())
      tensor = expand(builder, tensor, sizes, groups);
    if (op.isDpsInput(&operand))
      skipReshapes(tensor, indices);
    operands.push_back(tensor);
    maps.push_back(AffineMap::get(kinds.size(), 0, indices, op.getContext()));
  }
  // A loop of extent 1 may have lost the only operand that gave its extent.
  if (llvm::equal(operands, op->getOperands()) ||
      !inversePermutation(concatAffineMaps(maps, op.getContext())))
    return;

  ValueRange inits = ValueRange(operands).take_back(op.getNumDpsInits());
  auto split = GenericOp::create(builder, inits.getTypes(),
                                 ValueRange(operands).drop_back(inits.size()),
                                 inits, maps, kinds);
  split.getRegion().takeBody(op.getRegion());
  for (auto [old, value, groups] :
       llvm::zip_equal(op.getResults(), split.getResults(),
                       ArrayRef(reassociations).take_back(inits.size()))) {
    Value merged = value;
    if (value.getType() != old.getType()) {
      merged = tensor::CollapseShapeOp::create(builder, value, groups);
      merged = builder.createOrFold<tensor::CastOp>(old.getType(), merged);
    }
    old.replaceAllUsesWith(merged);
  }
  shapes.erase(op);

  split.walk([&](linalg::IndexOp index) {
    builder.setInsertionPoint(index);
    unsigned first = firsts[index.getDim()];
    Value flat = linalg::IndexOp::create(builder, first);
    for (auto [part, size] :
         llvm::drop_begin(llvm::enumerate(splits[index.getDim()]),
                          splits[index.getDim()].empty() ? 0 : 1)) {
      flat = arith::MulIOp::create(
          builder, flat,
          getValueOrCreateConstantIndexOp(builder, index.getLoc(), size));
      flat = arith::AddIOp::create(
          builder, flat, linalg::IndexOp::create(builder, first + part));
    }
    index.replaceAllUsesWith(flat);
    index.erase();
  });
}

namespace {
struct FoldReshapes : dtensor::impl::FoldReshapesPassBase<FoldReshapes> {
  void runOnOperation() override {
    func::FuncOp function = getOperation();
    if (failed(verifyStraightLine(function)))
      return signalPassFailure();
    normalizeLinalgOps(function);
    ReshapeFolder folder(function);
    folder.findCuts();
    for (GenericOp op :
         llvm::filter_to_vector(function.getOps<GenericOp>(), hasPlainMaps))
      folder.rewrite(op);

    // A slice or a library op may now take a reshape of a reshape that gives
    // the original tensor back.
    for (auto op : function.getOps<tensor::ExpandShapeOp>())
      if (Value source = stripReshapes(op);
          source.getType() == op.getType() &&
          op.getType().getNumDynamicDims() <= 1 &&
          !llvm::is_contained(op.getType().getShape(), 0))
        op.replaceAllUsesWith(source);
    if (failed(resolveSizes(function)))
      signalPassFailure();
  }
};
} // namespace
