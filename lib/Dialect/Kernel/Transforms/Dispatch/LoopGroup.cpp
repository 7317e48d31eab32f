//===- LoopGroup.cpp - Matching the loops of generics ---------------------===//

#include "LoopGroup.h"

#include "dtensor/Support/ElementBytes.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace mlir::dtensor;
using linalg::GenericOp;
using AxisSet = LoopGroup::AxisSet;
using Member = LoopGroup::Member;

/// These keep a kernel's pointers and values mostly in registers.
static constexpr size_t maxMembers = 16, maxTensors = 24, maxBodyOps = 256;
/// What a size is taken to be if it differs between ranks.
static constexpr int64_t assumedSize = 1024;

std::optional<Piece> Piece::match(GenericOp op) {
  if (op.getNumResults() != 1 || !op->hasOneUse())
    return std::nullopt;
  auto slice = op.getOutputs().front().getDefiningOp<tensor::ExtractSliceOp>();
  auto insertion = dyn_cast<tensor::InsertSliceOp>(*op->user_begin());
  if (!slice || !insertion || !slice->hasOneUse() ||
      insertion.getDest() != slice.getSource() ||
      !slice.getSource().hasNUses(2) ||
      !slice.isSameAs(insertion, isEqualConstantIntOrValue))
    return std::nullopt;
  return Piece{slice, insertion};
}

GenericOp Piece::getPrevious() const {
  auto earlier = slice->getOperand(0).getDefiningOp<tensor::InsertSliceOp>();
  auto op = earlier ? earlier.getSource().getDefiningOp<GenericOp>() : nullptr;
  return op && match(op) ? op : nullptr;
}

AffineMap Member::getIndices(OpOperand &operand) const {
  return op.getMatchingIndexingMap(&operand).replaceDimsAndSymbols(loops, {},
                                                                   maxAxes, 0);
}

AxisSet Member::getAxes(OpOperand &operand) const {
  AxisSet used = 0;
  getIndices(operand).walkExprs([&](AffineExpr expr) {
    if (auto axis = dyn_cast<AffineDimExpr>(expr))
      used |= 1U << axis.getPosition();
  });
  return used;
}

AxisSet Member::getReduced() const {
  AxisSet reduced = 0;
  for (OpOperand &output : op.getDpsInitsMutable())
    reduced |= axes & ~getAxes(output);
  return reduced;
}

/// Whether a later pass may find that the copy `op` is not needed. It may copy
/// an argument that is updated in place, a tensor into its slot in a bucket, or
/// an updated slice back to where it came from.
static bool mayBeElided(GenericOp op) {
  if (!linalg::isaCopyOpInterface(op))
    return false;
  Value source = op.getInputs().front();
  return isa<BlockArgument>(source) ||
         (source.getDefiningOp<tensor::CollapseShapeOp>() &&
          op.getNumLoops() == 1) ||
         (op.getOutputs().front().getDefiningOp<tensor::ExtractSliceOp>() &&
          !Piece::match(op));
}

const char *LoopGroup::whyAlone(GenericOp op) {
  SmallVector<int64_t> extents = op.getStaticLoopRanges();
  if (!op.hasPureTensorSemantics() || op.getNumResults() == 0 ||
      llvm::is_contained(extents, 0) || extents.size() > maxAxes)
    return "it computes no elements";
  if (mayBeElided(op))
    return "it is a copy that may not be needed";
  for (OpOperand &output : op.getDpsInitsMutable()) {
    if (!writesWhole(op, output))
      return "it writes only some elements of its result";
    if (op.payloadUsesValueFromOperand(&output) && !getStartingFill(output))
      return "it updates a tensor in place";
    AffineMap map = op.getMatchingIndexingMap(&output);
    bool isReduced = llvm::any_of(llvm::enumerate(extents), [&](auto loop) {
      return loop.value() != 1 && !map.isFunctionOfDim(loop.index());
    });
    if (isReduced &&
        !kernel::findCombiner(op.getMatchingBlockArgument(&output),
                              op.getMatchingYieldValue(&output)->get()))
      return "its reduction must run in order";
  }
  return nullptr;
}

const Member *LoopGroup::findMember(Operation *op) const {
  const auto *found = llvm::find_if(
      members, [&](const Member &member) { return member.op == op; });
  return found == members.end() ? nullptr : found;
}

SmallVector<const Member *> LoopGroup::findNeighbours(GenericOp op) const {
  SmallVector<const Member *> neighbours;
  std::optional<Piece> piece = Piece::match(op);
  if (!piece || !options->joinsPieces)
    return neighbours;
  for (const Member &member : members)
    if (std::optional<Piece> other = Piece::match(member.op))
      if (piece->getPrevious() == member.op || other->getPrevious() == op)
        neighbours.push_back(&member);
  return neighbours;
}

SmallVector<Operation *> LoopGroup::getOps() const {
  SmallVector<Operation *> ops;
  for (const Member &member : members) {
    ops.push_back(member.op);
    if (std::optional<Piece> piece = Piece::match(member.op);
        piece && findMember(piece->getPrevious()))
      ops.append({piece->slice, piece->slice.getSource().getDefiningOp()});
  }
  return ops;
}

LoopGroup::Axis LoopGroup::describeLoop(GenericOp op, unsigned loop) const {
  SmallVector<std::pair<Value, unsigned>> dims;
  AffineExpr index = getAffineDimExpr(loop, op.getContext());
  for (OpOperand &operand : op->getOpOperands())
    if (auto dim = op.getMatchingIndexingMap(&operand).getResultPosition(index))
      dims.emplace_back(operand.get(), *dim);
  for (auto [tensor, dim] : dims)
    if (int64_t size = cast<ShapedType>(tensor.getType()).getDimSize(dim);
        ShapedType::isStatic(size))
      return {shapes->constant(size), size, /*isStatic=*/true};
  AffineExpr size = shapes->getSize(dims.front().first, dims.front().second);
  return {
      size,
      Shapes::dependsOnlyOnSizes(size)
          ? std::max<int64_t>(shapes->evaluate(size, Sizes::Sample::Typical), 1)
          : assumedSize,
      /*isStatic=*/false};
}

double LoopGroup::count(AxisSet set) const {
  double total = 1;
  for (auto [index, axis] : llvm::enumerate(axes))
    if (set & 1U << index)
      total *= static_cast<double>(axis.typical);
  return total;
}

std::optional<double> LoopGroup::getSavedBytes(GenericOp op) const {
  auto countBytes = [&](const Member &member, OpOperand &operand) {
    return count(member.getAxes(operand)) *
           static_cast<double>(
               getElementBytes(getElementTypeOrSelf(operand.get())));
  };
  std::optional<double> saved;
  auto save = [&](double bytes) { saved = saved.value_or(0) + bytes; };
  for (OpOperand &own : op->getOpOperands()) {
    bool isInput = op.isDpsInput(&own);
    Value tensor = isInput ? own.get() : op.getTiedOpResult(&own);
    if (!isa<TensorType>(tensor.getType()))
      continue;
    if (const Member *producer = findMember(tensor.getDefiningOp())) {
      save(countBytes(*producer, *kernel::getDestination(tensor)) *
           (tensor.hasOneUse() ? 2 : 1));
      continue;
    }
    // Sharing a tensor that both only broadcast, such as a weight, saves too
    // little to move an op for.
    for (const Member &member : members) {
      auto inputs = member.op.getDpsInputOperands();
      auto *read = llvm::find_if(
          inputs, [&](OpOperand *input) { return input->get() == tensor; });
      if (read != inputs.end() &&
          (!isInput || member.getAxes(**read) == member.axes)) {
        save(countBytes(member, **read));
        break;
      }
    }
  }
  if (!findNeighbours(op).empty())
    save(0);
  return saved;
}

std::optional<Member> LoopGroup::matchLoops(GenericOp op) {
  MLIRContext *context = op.getContext();
  Member added{op, SmallVector<AffineExpr>(op.getNumLoops())};
  auto described =
      llvm::map_to_vector(llvm::seq(op.getNumLoops()), [&](unsigned loop) {
        return describeLoop(op, loop);
      });
  auto match = [&](unsigned loop, unsigned axis) {
    if (added.loops[loop] || added.axes & 1U << axis ||
        described[loop].isStatic != axes[axis].isStatic)
      return;
    added.loops[loop] = getAffineDimExpr(axis, context);
    added.axes |= 1U << axis;
  };
  for (auto [loop, description] : llvm::zip_equal(added.loops, described))
    if (description.isStatic && description.typical == 1)
      loop = getAffineConstantExpr(0, context);
  // A dimension of a tensor has one size, whatever `shapes` can prove.
  auto matchIndices = [&](OpOperand &own, AffineMap indices, bool isOneTensor) {
    for (auto [ours, theirs] :
         llvm::zip(op.getMatchingIndexingMap(&own).getResults(),
                   indices.getResults())) {
      auto loop = dyn_cast<AffineDimExpr>(ours);
      auto axis = dyn_cast<AffineDimExpr>(theirs);
      if (loop && axis &&
          (isOneTensor ||
           described[loop.getPosition()].size == axes[axis.getPosition()].size))
        match(loop.getPosition(), axis.getPosition());
    }
  };
  auto getTensor = [](OpOperand &operand) -> Value {
    auto owner = cast<GenericOp>(operand.getOwner());
    return owner.isDpsInit(&operand) ? owner.getTiedOpResult(&operand)
                                     : operand.get();
  };

  // A tensor that the group computes must be indexed alike everywhere, so those
  // go first.
  for (bool isComputed : {true, false})
    for (OpOperand &own : op->getOpOperands())
      for (const Member &member : members)
        for (OpOperand &other : member.op->getOpOperands())
          if (getTensor(own) == getTensor(other) &&
              isComputed == (op.isDpsInit(&own) || member.op.isDpsInit(&other)))
            matchIndices(own, member.getIndices(other), /*isOneTensor=*/true);
  for (const Member *neighbour : findNeighbours(op))
    matchIndices(*op.getDpsInitOperand(0),
                 neighbour->getIndices(*neighbour->op.getDpsInitOperand(0)),
                 /*isOneTensor=*/false);
  for (auto [loop, description] : llvm::enumerate(described)) {
    for (auto [index, axis] : llvm::enumerate(axes))
      if (axis.size == description.size)
        match(loop, index);
    if (added.loops[loop])
      continue;
    if (axes.size() == maxAxes)
      return std::nullopt;
    axes.push_back(description);
    match(loop, axes.size() - 1);
  }
  return added;
}

SmallVector<unsigned> LoopGroup::sort(AxisSet set) const {
  SetVector<unsigned> order;
  auto takeFrom = [&](const Member &member, OpOperand &operand) {
    if (!order.empty() || (member.getAxes(operand) & set) != set)
      return;
    for (AffineExpr index : member.getIndices(operand).getResults())
      if (auto axis = dyn_cast<AffineDimExpr>(index);
          axis && set & 1U << axis.getPosition())
        order.insert(axis.getPosition());
  };
  for (const Member &member : members)
    for (OpOperand &output : member.op.getDpsInitsMutable())
      takeFrom(member, output);
  for (const Member &member : members)
    for (OpOperand *input : member.op.getDpsInputOperands())
      takeFrom(member, *input);
  for (unsigned axis : llvm::seq(maxAxes))
    if (set & 1U << axis)
      order.insert(axis);
  return llvm::to_vector(order);
}

const char *LoopGroup::checkDependences() const {
  DenseSet<Value> tensors;
  size_t bodyOps = 0;
  for (const Member &member : members) {
    bodyOps += member.op.getBody()->getOperations().size();
    for (OpResult result : member.op->getResults()) {
      for (OpOperand &use : result.getUses()) {
        Operation *owner = use.getOwner();
        const Member *user = findMember(owner);
        if (findMember(owner->getParentOfType<GenericOp>()))
          return "one gathers from the other's result";
        if (!user)
          tensors.insert(result);
        else if (user->op.isDpsInit(&use) ||
                 user->getIndices(use) !=
                     member.getIndices(*kernel::getDestination(result)))
          return "one reads the other's result in another order";
      }
    }
    for (Value input : member.op.getInputs())
      if (!findMember(input.getDefiningOp()))
        tensors.insert(input);
  }
  if (members.size() > maxMembers || tensors.size() > maxTensors ||
      bodyOps > maxBodyOps)
    return "the kernel would need too many registers";
  return nullptr;
}

static bool areDisjoint(tensor::ExtractSliceOp a, tensor::ExtractSliceOp b) {
  if (!a.hasUnitStride() || !b.hasUnitStride())
    return false;
  for (auto [x, y, m, n] :
       llvm::zip_equal(a.getStaticOffsets(), b.getStaticOffsets(),
                       a.getStaticSizes(), b.getStaticSizes()))
    if (ShapedType::isStaticShape({x, y, m, n}) && (x + m <= y || y + n <= x))
      return true;
  return false;
}

const char *LoopGroup::checkPieces() const {
  for (const Member &member : members) {
    std::optional<Piece> piece = Piece::match(member.op), earlier = piece;
    while (earlier && findMember(earlier->getPrevious())) {
      earlier = Piece::match(earlier->getPrevious());
      if (earlier && !areDisjoint(piece->slice, earlier->slice))
        return "they write slices that may overlap";
    }
  }
  return nullptr;
}

const char *LoopGroup::append(GenericOp op) {
  std::optional<Member> member = matchLoops(op);
  if (!member)
    return "they have too many loops";
  members.push_back(*member);
  const char *reason = checkDependences();
  return reason ? reason : checkPieces();
}

const char *LoopGroup::add(GenericOp op) {
  const char *reason = whyAlone(op);
  if (!reason)
    reason = append(op);
  return reason || members.size() == 1 ? reason : chooseForm();
}

const char *LoopGroup::addEpilogue(GenericOp op) {
  // Each element of the matmul's result is a row.
  rows = members.front().axes & ~members.front().getReduced();
  return append(op);
}
