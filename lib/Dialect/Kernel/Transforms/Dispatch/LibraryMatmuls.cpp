//===- LibraryMatmuls.cpp - Dispatches for library calls ------------------===//

#include "LibraryMatmuls.h"

#include "dtensor/Dialect/Kernel/Transforms/Epilogue.h"
#include "mlir/IR/IRMapping.h"
#include "mlir/IR/Matchers.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace mlir::dtensor;
using linalg::GenericOp;

/// Whether `slice` takes whole consecutive rows, which lie as in a dense
/// tensor.
static bool takesWholeRows(tensor::ExtractSliceOp slice) {
  ArrayRef<int64_t> row = slice.getStaticSizes().drop_front();
  return slice.hasUnitStride() && ShapedType::isStaticShape(row) &&
         row == slice.getSourceType().getShape().drop_front();
}

static bool isInSlice(Value tensor) {
  while (OpOperand *source = kernel::getDestination(tensor)) {
    if (auto slice = dyn_cast<tensor::ExtractSliceOp>(source->getOwner());
        slice && slice.getSourceType().getRank() > 0 && !takesWholeRows(slice))
      return true;
    tensor = source->get();
  }
  return false;
}

/// Whether one library call does the whole reduction of `matmul`, from zero.
/// Otherwise the sums need memory of their own.
static bool reducesAtOnce(GenericOp matmul) {
  GenericOp fill = getStartingFill(*matmul.getDpsInitOperand(0));
  SmallVector<AffineMap> maps = matmul.getIndexingMapsArray();
  SmallVector<int64_t> extents = matmul.getStaticLoopRanges();
  if (!fill || !matchPattern(getFillValue(fill), m_AnyZeroFloat()) ||
      !llvm::all_of(maps,
                    [](AffineMap map) {
                      return map.dropZeroResults().isProjectedPermutation();
                    }) ||
      MatmulLoops(maps, extents).reduced != 1)
    return false;
  // The loops of a slice may not merge as those of a dense tensor do.
  size_t numReduced = llvm::count_if(llvm::enumerate(extents), [&](auto loop) {
    return loop.value() != 1 && !maps.back().isFunctionOfDim(loop.index());
  });
  return numReduced == 1 || llvm::none_of(matmul.getInputs(), isInSlice);
}

/// How the owner of `use` indexes `operand`, in the loops of `matmul`, whose
/// result `use` reads once.
static AffineMap inLoopsOf(GenericOp matmul, OpOperand &use,
                           OpOperand &operand) {
  auto user = cast<GenericOp>(use.getOwner());
  return user.getMatchingIndexingMap(&operand)
      .compose(inverseAndBroadcastProjectedPermutation(
          user.getMatchingIndexingMap(&use)))
      .compose(matmul.getIndexingMapsArray().back());
}

/// Lists the loops that index the dimensions of `map`, but for those that run
/// once.
static SmallVector<unsigned> getLoopOrder(AffineMap map,
                                          ArrayRef<int64_t> extents) {
  SmallVector<unsigned> order;
  for (AffineExpr index : map.getResults())
    if (auto loop = dyn_cast<AffineDimExpr>(index);
        loop && extents[loop.getPosition()] != 1)
      order.push_back(loop.getPosition());
  return order;
}

/// Whether `use` reads each element of a matmul's result once.
static bool readsOnce(OpOperand &use) {
  auto user = dyn_cast<GenericOp>(use.getOwner());
  if (!user || !user.isDpsInput(&use) || !writesWhole(user, use))
    return false;
  SmallVector<int64_t> extents = user.getStaticLoopRanges();
  return getLoopOrder(user.getMatchingIndexingMap(&use), extents).size() ==
         extents.size() - llvm::count(extents, 1);
}

/// Returns null if a library can do the work of the owner of `use` at no cost,
/// and otherwise the reason.
static const char *checkEpilogue(GenericOp matmul, OpOperand &use) {
  auto user = cast<GenericOp>(use.getOwner());
  std::optional<Epilogue> epilogue = Epilogue::match(matmul, user);
  if (!epilogue || !writesWhole(user, *user.getDpsInitOperand(0)))
    return "a library can only add a bias, apply an activation and round";

  SmallVector<int64_t> extents = matmul.getStaticLoopRanges();
  SmallVector<AffineMap> maps = matmul.getIndexingMapsArray();
  SmallVector<unsigned> plain = getLoopOrder(maps.back(), extents);
  auto countCalls = [&] {
    MatmulLoops loops(maps, extents);
    return std::max(
        loops.batch + std::max(loops.left, 1) + std::max(loops.right, 1), 3);
  };
  int before = countCalls();
  maps.back() = inLoopsOf(matmul, use, *user.getDpsInitOperand(0));
  SmallVector<unsigned> order = getLoopOrder(maps.back(), extents);
  auto slice =
      user.getOutputs().front().getDefiningOp<tensor::ExtractSliceOp>();
  bool isBatchInnermost = !order.empty() &&
                          maps[0].isFunctionOfDim(order.back()) &&
                          maps[1].isFunctionOfDim(order.back());
  if (order.size() != plain.size() || countCalls() > before ||
      (order != plain && isBatchInnermost) ||
      (slice && (!slice.hasUnitStride() || slice.getType().getRank() == 0 ||
                 slice.getStaticSizes().back() == 1)))
    return "a library cannot write the result in that order";
  if (!epilogue->bias)
    return nullptr;

  // The bias must have an element for each column of the GEMM: for the
  // innermost loops of the result that index one input alone.
  SmallVector<unsigned> columns;
  for (unsigned loop : llvm::reverse(order)) {
    if (!llvm::all_of(ArrayRef(maps).drop_back(), [&](AffineMap map) {
          return map.isFunctionOfDim(loop) == map.isFunctionOfDim(order.back());
        }))
      break;
    columns.insert(columns.begin(), loop);
  }
  auto part = epilogue->bias->get().getDefiningOp<tensor::ExtractSliceOp>();
  AffineMap bias = inLoopsOf(matmul, use, *epilogue->bias);
  if (isBatchInnermost || columns.empty() ||
      !bias.dropZeroResults().isProjectedPermutation() ||
      columns != getLoopOrder(bias, extents) ||
      (part && (!part.hasUnitStride() || part.getStaticSizes().back() == 1)) ||
      (columns.size() > 1 &&
       (slice || part || llvm::any_of(matmul.getInputs(), isInSlice) ||
        before > 3)))
    return "a library adds a bias only along the columns";
  return nullptr;
}

/// The ops of a body from `sums` to their rounding to `narrow`, which is last:
/// perhaps the addition of a bias, and its extension. Empty if the body uses
/// the sums in any other way.
static SmallVector<Operation *> findRounding(BlockArgument sums, Type narrow) {
  SmallVector<Operation *> ops;
  Value wide = sums;
  if (auto add = wide.hasOneUse() ? dyn_cast<arith::AddFOp>(*wide.user_begin())
                                  : nullptr) {
    auto bias = (add.getLhs() == wide ? add.getRhs() : add.getLhs())
                    .getDefiningOp<arith::ExtFOp>();
    auto element = bias ? dyn_cast<BlockArgument>(bias.getIn()) : nullptr;
    if (!element || element.getOwner() != sums.getOwner())
      return {};
    ops = {bias, add};
    wide = add;
  }
  if (wide.use_empty() || !llvm::all_of(wide.getUsers(), [&](Operation *op) {
        auto rounding = dyn_cast<arith::TruncFOp>(op);
        return rounding && rounding.getType() == narrow &&
               !rounding.getRoundingmode();
      }))
    return {};
  ops.push_back(*wide.user_begin());
  return ops;
}

/// If the owner of `use` begins by rounding it, perhaps with a bias, moves that
/// into a generic of its own and returns the generic. Fusion has put it there,
/// but a matmul is faster if it writes the narrow type.
static GenericOp extractRounding(GenericOp matmul, OpOperand &use,
                                 Shapes &shapes) {
  auto user = cast<GenericOp>(use.getOwner());
  Type narrow = getElementTypeOrSelf(matmul.getInputs().front());
  BlockArgument element = user.getMatchingBlockArgument(&use);
  SmallVector<Operation *> ops = findRounding(element, narrow);
  auto empty = kernel::getDestination(matmul.getOutputs().front())
                   ->get()
                   .getDefiningOp<tensor::EmptyOp>();
  if (ops.empty() || !empty)
    return nullptr;

  OpBuilder builder(matmul->getNextNode());
  AffineMap identity =
      builder.getMultiDimIdentityMap(empty.getType().getRank());
  SmallVector<Value> inputs{use.get()}, arguments{element};
  SmallVector<AffineMap> maps{identity};
  if (ops.size() > 1) {
    auto argument = cast<BlockArgument>(ops.front()->getOperand(0));
    OpOperand *bias = user.getMatchingOpOperand(argument);
    if (!readsOnce(use) || !user.isDpsInput(bias))
      return nullptr;
    AffineMap map = user.getMatchingIndexingMap(bias).compose(
        inverseAndBroadcastProjectedPermutation(
            user.getMatchingIndexingMap(&use)));
    // A residual is not a bias, and is better added in the user's kernel.
    if (getLoopOrder(map, empty.getType().getShape()).size() ==
        getLoopOrder(identity, empty.getType().getShape()).size())
      return nullptr;
    inputs.push_back(bias->get());
    arguments.push_back(argument);
    maps.push_back(map);
    builder.setInsertionPoint(user);
  }
  maps.push_back(identity);
  Location loc = matmul.getLoc();
  Value init =
      tensor::EmptyOp::create(builder, loc, empty.getMixedSizes(), narrow);
  auto rounding = GenericOp::create(
      builder, loc, init.getType(), inputs, init, maps,
      SmallVector<utils::IteratorType>(identity.getNumDims(),
                                       utils::IteratorType::parallel),
      [&](OpBuilder &body, Location, ValueRange elements) {
        IRMapping mapping;
        mapping.map(arguments, elements);
        Operation *last = nullptr;
        for (Operation *op : ops)
          last = body.clone(*op, mapping);
        linalg::YieldOp::create(body, loc, last->getResults());
      });

  use.set(rounding.getResult(0));
  element.setType(narrow);
  for (Operation *op : llvm::to_vector(ops.back()->getOperand(0).getUsers())) {
    op->getResult(0).replaceAllUsesWith(element);
    shapes.erase(op);
  }
  for (Operation *op : llvm::reverse(ArrayRef(ops).drop_back()))
    if (op->use_empty())
      shapes.erase(op);
  return rounding;
}

/// Wraps `matmul` and its only user, or returns the reason why not.
static const char *wrap(GenericOp matmul, LoopGroup group) {
  OpOperand &use = *matmul->use_begin();
  if (!readsOnce(use))
    return "a library's epilogue is elementwise";
  if (const char *reason = checkEpilogue(matmul, use))
    return reason;
  if (const char *reason = group.addEpilogue(cast<GenericOp>(use.getOwner())))
    return reason;
  Gap gap(matmul, group.getOps());
  if (gap.obstacle)
    return gap.obstacle;
  if (gap.crossesCollective || gap.numCrossed > maxLaunchesCrossed)
    return "they are far apart";
  group.build(gap);
  return nullptr;
}

bool dtensor::wrapWithEpilogue(GenericOp matmul, LoopGroup group,
                               Shapes &shapes) {
  if (!matmul->hasOneUse())
    return false;
  OpOperand &use = *matmul->use_begin();
  auto user = dyn_cast<GenericOp>(use.getOwner());
  if (!user || !user.isDpsInput(&use))
    return false;
  const char *reason = reducesAtOnce(matmul)
                           ? group.add(matmul)
                           : "the matmul's sums need memory of their own";
  if (reason) {
    remarkOnMissedFusion(user, matmul, reason);
    return false;
  }
  reason = wrap(matmul, group);
  if (!reason)
    return true;
  remarkOnMissedFusion(user, matmul, reason);
  return extractRounding(matmul, use, shapes) && !wrap(matmul, group);
}
