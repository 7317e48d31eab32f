//===- Head.cpp - A model's head and the loss that follows it -------------===//

#include "Loss/Head.h"

#include "Graph.h"
#include "dtensor/Dialect/Collective/IR/Collective.h"
#include "dtensor/Dialect/Utils/Generics.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

using namespace mlir;
using namespace mlir::dtensor;

bool dtensor::couldBeHead(linalg::GenericOp op) {
  return op.hasPureTensorSemantics() && isMatmul(op) &&
         op.getNumReductionLoops() == 1 &&
         op.getRank(op.getDpsInitOperand(0)) > 1;
}

linalg::GenericOp dtensor::getOnlyRounding(Value value) {
  auto op = value.hasOneUse() ? dyn_cast<linalg::GenericOp>(*value.user_begin())
                              : nullptr;
  return op && linalg::isaElemwiseSingleUnaryOpInterface(op) &&
                 isa<arith::TruncFOp>(op.getBody()->front())
             ? op
             : nullptr;
}

static ArrayRef<int64_t> getShape(Value value) {
  return cast<ShapedType>(value.getType()).getShape();
}

namespace {
/// A tensor that a linalg op uses, with the loop that indexes each dimension.
/// A dimension that is indexed in any other way has no loop.
struct Access {
  Value tensor;
  SmallVector<std::optional<unsigned>> loops;
};
} // namespace

/// The operands, the results and the gathers of `op`.
static SmallVector<Access> getAccesses(linalg::LinalgOp op) {
  SmallVector<Access> accesses;
  for (OpOperand &use : op->getOpOperands()) {
    if (!isa<RankedTensorType>(use.get().getType()))
      continue;
    Access access = {use.get(), {}};
    for (AffineExpr expr : op.getMatchingIndexingMap(&use).getResults()) {
      auto loop = dyn_cast<AffineDimExpr>(expr);
      access.loops.push_back(loop ? std::optional(loop.getPosition())
                                  : std::nullopt);
    }
    accesses.push_back(access);
    if (op.isDpsInit(&use))
      accesses.push_back(
          {op->getResult(use.getOperandNumber() - op.getNumDpsInputs()),
           access.loops});
  }
  op->walk([&](tensor::ExtractOp extract) {
    Access access = {extract.getTensor(), {}};
    for (Value index : extract.getIndices()) {
      auto loop = index.getDefiningOp<linalg::IndexOp>();
      access.loops.push_back(loop ? std::optional<unsigned>(loop.getDim())
                                  : std::nullopt);
    }
    accesses.push_back(access);
  });
  return accesses;
}

/// Whether the body of `op` uses a token's position for anything but to read
/// that token's row of a tensor.
static bool usesPositions(linalg::LinalgOp op, ArrayRef<unsigned> tokenLoops) {
  auto visit = [&](linalg::IndexOp index) {
    return WalkResult(failure(
        llvm::is_contained(tokenLoops, index.getDim()) &&
        !llvm::all_of(index->getUsers(), llvm::IsaPred<tensor::ExtractOp>)));
  };
  return op->walk(visit).wasInterrupted();
}

FailureOr<Head::Found> Head::followLoops(linalg::LinalgOp op) {
  SmallVector<Access> accesses = getAccesses(op);
  auto *known = llvm::find_if(
      accesses, [&](const Access &each) { return rows.contains(each.tensor); });
  if (known == accesses.end() ||
      !llvm::all_of(op.getIndexingMapsArray(), [](AffineMap map) {
        return map.dropZeroResults().isProjectedPermutation();
      }))
    return failure();
  TokenRows seed = rows.at(known->tensor);
  SmallVector<unsigned> tokens;
  for (auto [dim, size, loop] :
       llvm::enumerate(getShape(known->tensor), known->loops)) {
    if (size == 1 || dim == seed.column)
      continue;
    if (!loop)
      return failure();
    tokens.push_back(*loop);
  }
  if (tokens.empty() || usesPositions(op, tokens))
    return failure();
  std::optional<unsigned> vocabulary =
      seed.isWide && seed.column ? known->loops[*seed.column] : std::nullopt;

  Found found;
  for (const Access &access : accesses) {
    SmallVector<unsigned> own, others;
    for (auto [dim, size, loop] :
         llvm::enumerate(getShape(access.tensor), access.loops))
      if (size != 1 && loop && llvm::is_contained(tokens, *loop))
        own.push_back(*loop);
      else if (size != 1)
        others.push_back(dim);
    // The tokens outside a window must not be added to a sum.
    bool isResult = access.tensor.getDefiningOp() == op;
    if (own.empty() && !(isResult && seed.window))
      continue;
    if (own != tokens || others.size() > 1)
      return failure();
    TokenRows each = {std::nullopt, false, seed.window};
    if (!others.empty())
      each.column = others.front();
    each.isWide =
        rows.lookup(access.tensor).isWide ||
        (each.column && vocabulary && access.loops[*each.column] == vocabulary);
    found.emplace_back(access.tensor, each);
  }
  tokenLoops[op] = tokens;
  return found;
}

Value Head::getWhole(OffsetSizeAndStrideOpInterface slice) {
  return isa<tensor::InsertSliceOp>(slice) ? slice->getResult(0)
                                           : slice->getOperand(0);
}

FailureOr<Head::Found> Head::followSlice(OffsetSizeAndStrideOpInterface slice) {
  bool inserts = isa<tensor::InsertSliceOp>(slice);
  Value whole = getWhole(slice),
        part = inserts ? slice->getOperand(0) : slice->getResult(0);
  TokenRows seed = rows.lookup(rows.contains(whole) ? whole : part);
  size_t rank = getShape(whole).size();
  if (!seed.isWide || seed.column != rank - 1 ||
      getShape(part).size() != rank || !slice.hasUnitStride() ||
      (inserts && !isZeroFill(slice->getOperand(1))) ||
      !shapes->areEqual(shapes->getSize(whole, rank - 1),
                        shapes->getSize(part, rank - 1)))
    return failure();
  return Found{{whole, {seed.column, true, {}}},
               {part, {seed.column, true, slice}}};
}

FailureOr<Head::Found> Head::followView(Operation *op) {
  Value source = op->getOperand(0), result = op->getResult(0);
  auto [known, other] = rows.contains(source) ? std::pair(source, result)
                                              : std::pair(result, source);
  TokenRows seed = rows.lookup(known);
  SmallVector<ReassociationIndices> groups;
  if (auto collapse = dyn_cast<tensor::CollapseShapeOp>(op))
    groups = collapse.getReassociationIndices();
  else if (auto expand = dyn_cast<tensor::ExpandShapeOp>(op))
    groups = expand.getReassociationIndices();
  if (groups.empty() || !seed.column)
    return Found{{other, seed}};

  // The column must stay a dimension of its own, apart from sizes of 1.
  bool isKnownExpanded = getShape(known).size() > groups.size();
  ArrayRef<int64_t> expanded = getShape(isKnownExpanded ? known : other);
  for (auto [collapsed, group] : llvm::enumerate(groups)) {
    auto dims = llvm::filter_to_vector(
        group, [&](int64_t dim) { return expanded[dim] != 1; });
    if (dims.size() == 1 &&
        seed.column == (isKnownExpanded ? dims.front() : collapsed)) {
      seed.column = isKnownExpanded ? collapsed : dims.front();
      return Found{{other, seed}};
    }
  }
  return failure();
}

bool Head::agree(const TokenRows &lhs, const TokenRows &rhs) {
  OffsetSizeAndStrideOpInterface first = lhs.window, second = rhs.window;
  if (lhs.column != rhs.column || !first || !second)
    return lhs.column == rhs.column && !first && !second;
  return first.isSameAs(second, [&](OpFoldResult a, OpFoldResult b) {
    return shapes->areEqual(shapes->lift(a), shapes->lift(b));
  });
}

LogicalResult Head::add(Operation *op) {
  FailureOr<Found> found = failure();
  if (auto loops = dyn_cast<linalg::LinalgOp>(op))
    found = followLoops(loops);
  else if (isa<tensor::ExtractSliceOp, tensor::InsertSliceOp>(op))
    found = followSlice(cast<OffsetSizeAndStrideOpInterface>(op));
  else if (isa<tensor::CollapseShapeOp, tensor::ExpandShapeOp, RedistributeOp,
               collective::AllReduceOp, collective::WaitOp>(op))
    found = followView(op);
  if (failed(found) || llvm::any_of(*found, [&](const auto &each) {
        auto known = rows.find(each.first);
        return known != rows.end() && !agree(known->second, each.second);
      }))
    return failure();
  // Unrelated ops may share a blank tensor, so it gets no entry.
  for (auto &[value, each] : *found)
    if (!isBlank(value))
      rows.try_emplace(value, each);
  ops.insert(op);
  return success();
}

std::optional<Head> Head::find(linalg::GenericOp matmul, Shapes &shapes) {
  Head head(shapes);
  Value logits = matmul.getResult(0);
  head.rows[logits] = {getShape(logits).size() - 1, /*isWide=*/true, {}};
  if (failed(head.add(matmul)))
    return std::nullopt;
  Block *body = matmul->getBlock();
  auto isReturn = llvm::IsaPred<func::ReturnOp>;
  for (size_t next = 0; next < head.ops.size(); ++next) {
    Operation *op = head.ops[next];
    // A wide input whose producer cannot join, such as soft labels, is sliced.
    for (Value input : getInputs(op))
      if (Operation *producer = input.getDefiningOp();
          producer && head.isWide(input) && !head.ops.contains(producer))
        std::ignore = head.add(producer);
    for (Value result : op->getResults()) {
      if (!head.isWide(result)) {
        if (Operation *rounding = getOnlyRounding(result);
            rounding && head.rows.contains(result))
          std::ignore = head.add(rounding);
        continue;
      }
      for (OpOperand &use : result.getUses()) {
        Operation *user = body->findAncestorOpInBlock(*use.getOwner());
        if (isReturn(user))
          head.returned.push_back(&use);
        else if (isa<ToLocalOp>(user) &&
                 llvm::all_of(user->getUsers(), isReturn))
          llvm::append_range(head.returned,
                             llvm::make_pointer_range(user->getUses()));
        else if (!isa<tensor::DimOp>(user) && !head.ops.contains(user) &&
                 failed(head.add(user)))
          return std::nullopt;
      }
    }
  }
  return head;
}
