//===- LoopNest.cpp - A kernel as loops and strides -----------------------===//

#include "Codegen/LoopNest.h"

#include "Codegen/BodyTranslator.h"
#include "dtensor/Dialect/Kernel/IR/Kernel.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"

using namespace mlir;
using namespace mlir::dtensor;

Position dtensor::advance(CodeBuilder &builder, const Position &position,
                          const Loop &loop, Value index) {
  Position moved;
  for (auto [offset, stride] : llvm::zip_equal(position, loop.strides))
    moved.push_back(
        builder.add(offset, builder.mul(index, builder.i64(stride))));
  return moved;
}

Values
dtensor::emitLoops(CodeBuilder &builder, ArrayRef<Loop> loops,
                   const Position &start, ValueRange state,
                   function_ref<Values(const Position &, ValueRange)> body) {
  if (loops.empty())
    return body(start, state);
  Value zero = builder.i64(0), one = builder.i64(1);
  return builder.loop(zero, builder.i64(loops.front().extent), one, state,
                      [&](Value index, ValueRange current) {
                        return emitLoops(
                            builder, loops.drop_front(),
                            advance(builder, start, loops.front(), index),
                            current, body);
                      });
}

Size dtensor::countIterations(ArrayRef<Loop> loops) {
  Size count = 1;
  for (const Loop &loop : loops)
    count = count * loop.extent;
  return count;
}

static Size add(CodeBuilder &host, const Size &a, const Size &b) {
  return a == 0 ? b : Size(host.add(host.i64(a), host.i64(b)));
}

/// Adds the affine `expr`, scaled by `stride`, to the access being built: its
/// coefficients go to each loop's last stride, and its constant to `offset`.
static LogicalResult addLinear(CodeBuilder &host, AffineExpr expr,
                               const Size &stride, MutableArrayRef<Loop> loops,
                               Size &offset) {
  if (auto dim = dyn_cast<AffineDimExpr>(expr)) {
    Size &sum = loops[dim.getPosition()].strides.back();
    sum = add(host, sum, stride);
    return success();
  }
  if (auto constant = dyn_cast<AffineConstantExpr>(expr)) {
    offset = add(host, offset, stride * constant.getValue());
    return success();
  }
  auto binary = dyn_cast<AffineBinaryOpExpr>(expr);
  if (expr.getKind() == AffineExprKind::Add)
    return success(
        succeeded(addLinear(host, binary.getLHS(), stride, loops, offset)) &&
        succeeded(addLinear(host, binary.getRHS(), stride, loops, offset)));
  if (expr.getKind() == AffineExprKind::Mul)
    if (auto factor = dyn_cast<AffineConstantExpr>(binary.getRHS()))
      return addLinear(host, binary.getLHS(), stride * factor.getValue(), loops,
                       offset);
  return failure();
}

void dtensor::mergeNeighbours(SmallVectorImpl<Loop> &loops) {
  for (size_t inner = loops.size(); inner-- > 1;) {
    Loop &outer = loops[inner - 1];
    bool continues = llvm::equal(outer.strides, loops[inner].strides,
                                 [&](const Size &far, const Size &near) {
                                   return far == near * loops[inner].extent;
                                 });
    if (!continues)
      continue;
    outer = {outer.extent * loops[inner].extent, loops[inner].strides};
    loops.erase(loops.begin() + inner);
  }
}

void dtensor::sortAndMerge(SmallVectorImpl<Loop> &loops) {
  llvm::sort(loops, [](const Loop &a, const Loop &b) {
    return !a.strides.empty() &&
           a.strides.front().estimate() > b.strides.front().estimate();
  });
  mergeNeighbours(loops);
}

SmallVector<Loop> dtensor::getLoops(linalg::GenericOp op,
                                    const HostValues &values) {
  SmallVector<Loop> loops(op.getNumLoops());
  llvm::SmallBitVector isStatic(loops.size());
  for (OpOperand &operand : op->getOpOperands()) {
    AffineMap map = op.getMatchingIndexingMap(&operand);
    for (auto [dim, expr] : llvm::enumerate(map.getResults())) {
      auto loop = dyn_cast<AffineDimExpr>(expr);
      if (!loop || isStatic[loop.getPosition()])
        continue;
      const Size &size = values.getView(operand.get()).sizes[dim];
      loops[loop.getPosition()].extent = size;
      isStatic[loop.getPosition()] = size.getConstant().has_value();
    }
  }
  return loops;
}

FailureOr<Access> dtensor::addAccess(MutableArrayRef<Loop> loops,
                                     OpOperand &operand, AffineMap map,
                                     const HostValues &values,
                                     CodeBuilder &host) {
  auto op = cast<linalg::GenericOp>(operand.getOwner());
  const View &view = values.getView(operand.get());
  Size offset = 0;
  for (Loop &loop : loops)
    loop.strides.emplace_back(0);
  for (auto [expr, stride] : llvm::zip_equal(map.getResults(), view.strides))
    if (failed(addLinear(host, expr, stride, loops, offset)))
      return op.emitError("cannot generate code for the indexing map ")
             << AffineMapAttr::get(map) << ": it is not linear";
  Access access;
  access.value = op.getMatchingBlockArgument(&operand);
  if (view.pointer)
    access.pointer = host.address(view.pointer, view.element, host.i64(offset));
  return access;
}

Access dtensor::addIndexAccess(MutableArrayRef<Loop> loops, Value index,
                               size_t position) {
  for (auto [dim, loop] : llvm::enumerate(loops))
    loop.strides.emplace_back(dim == position ? 1 : 0);
  Access access;
  access.value = index;
  return access;
}

FailureOr<LoopNest> LoopNest::get(linalg::GenericOp op,
                                  const HostValues &values, CodeBuilder &host) {
  if (failed(BodyTranslator::verify(*op.getBody())))
    return failure();
  LoopNest nest;
  nest.body = op.getBody();
  nest.numOutputs = op.getNumDpsInits();
  SmallVector<Loop> loops = getLoops(op, values);

  auto operands =
      llvm::to_vector(llvm::make_pointer_range(op.getDpsInitsMutable()));
  for (OpOperand *input : op.getDpsInputOperands())
    if (op.payloadUsesValueFromOperand(input))
      operands.push_back(input);
  for (OpOperand *operand : operands) {
    FailureOr<Access> access = addAccess(
        loops, *operand, op.getMatchingIndexingMap(operand), values, host);
    if (failed(access))
      return failure();
    if (!access->pointer)
      return op.emitOpError("needs memory for operand ")
             << operand->getOperandNumber() << ", which is private";
    nest.accesses.push_back(*access);
  }
  op.walk([&](linalg::IndexOp index) {
    nest.accesses.push_back(addIndexAccess(loops, index, index.getDim()));
  });

  // With an output map such as i + j, different iterations write one element,
  // so all loops must run in order.
  nest.isReassociable = llvm::all_of(
      ArrayRef(operands).take_front(nest.numOutputs), [&](OpOperand *output) {
        return op.getMatchingIndexingMap(output)
            .dropZeroResults()
            .isProjectedPermutation();
      });
  for (const Loop &loop : loops) {
    if (loop.extent == 1)
      continue;
    bool isCarried = !nest.isReassociable ||
                     llvm::is_contained(
                         ArrayRef(loop.strides).take_front(nest.numOutputs), 0);
    isCarried ? nest.carried.push_back(loop) : nest.parallel.push_back(loop);
  }
  sortAndMerge(nest.parallel);
  mergeNeighbours(nest.carried);

  for (size_t index : llvm::seq(nest.numOutputs)) {
    Access &output = nest.accesses[index];
    auto staysPut = [&](const Loop &loop) { return loop.strides[index] == 0; };
    output.isAccumulator = llvm::all_of(nest.carried, staysPut);
    if (output.isAccumulator)
      output.combiner =
          kernel::findCombiner(cast<BlockArgument>(output.value),
                               nest.body->getTerminator()->getOperand(index));
    if (!output.combiner && llvm::any_of(nest.carried, staysPut))
      nest.isReassociable = false;
  }
  return nest;
}

void LoopNest::follow(kernel::StrategyAttr strategy) {
  threads = strategy ? strategy.getThreads() : 0;
  lanes = strategy ? strategy.getLanes() : 0;
}

bool LoopNest::isEmpty() const {
  return countIterations(parallel) == 0 || countIterations(carried) == 0;
}
