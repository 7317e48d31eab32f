//===- SinkScalars.cpp - Reading elements only inside generics ------------===//

#include "PassDetail.h"
#include "dtensor/Dialect/Flow/IR/Flow.h"
#include "dtensor/Dialect/Utils/Elementwise.h"
#include "mlir/Dialect/Arith/Utils/Utils.h"
#include "mlir/IR/IRMapping.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_SINKSCALARSPASS
#include "dtensor/Dialect/Kernel/Transforms/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;

static Value materialize(ImplicitLocOpBuilder &builder, OpFoldResult index) {
  return getValueOrCreateConstantIndexOp(builder, builder.getLoc(), index);
}

/// Builds a generic that computes the slice by gathering its elements.
static linalg::GenericOp gatherSlice(tensor::ExtractSliceOp op) {
  ImplicitLocOpBuilder builder(op.getLoc(), op);
  Value empty = tensor::EmptyOp::create(builder, op.getType(), op.getSizes());
  llvm::SmallBitVector dropped = op.getDroppedDims();
  auto element = [&](ImplicitLocOpBuilder &body, ValueRange) -> Value {
    SmallVector<Value> indices;
    uint64_t loop = 0;
    for (auto [dim, offset, stride] :
         llvm::enumerate(op.getMixedOffsets(), op.getMixedStrides())) {
      Value &index = indices.emplace_back(materialize(body, offset));
      if (dropped[dim])
        continue;
      Value step = linalg::IndexOp::create(body, loop++);
      step = arith::MulIOp::create(body, step, materialize(body, stride));
      index = arith::AddIOp::create(body, index, step);
    }
    return tensor::ExtractOp::create(body, op.getSource(), indices);
  };
  return buildElementwise(builder, {}, empty, element);
}

/// Builds a generic that computes the insertion, by selecting the inserted or
/// the old value for each element.
static linalg::GenericOp selectSlice(tensor::InsertSliceOp op) {
  ImplicitLocOpBuilder builder(op.getLoc(), op);
  llvm::SmallBitVector dropped = op.getDroppedDims();
  auto element = [&](ImplicitLocOpBuilder &body, ValueRange old) -> Value {
    using namespace arith;
    SmallVector<Value> indices;
    Value isInside = ConstantIntOp::create(body, 1, 1);
    auto require = [&](CmpIPredicate predicate, Value a, Value b) {
      isInside =
          AndIOp::create(body, isInside, CmpIOp::create(body, predicate, a, b));
    };
    for (auto [dim, offset, size, stride] : llvm::enumerate(
             op.getMixedOffsets(), op.getMixedSizes(), op.getMixedStrides())) {
      Value position = linalg::IndexOp::create(body, dim);
      position = SubIOp::create(body, position, materialize(body, offset));
      Value step = materialize(body, stride);
      Value index = DivSIOp::create(body, position, step);
      require(CmpIPredicate::eq, MulIOp::create(body, index, step), position);
      require(CmpIPredicate::ult, index, materialize(body, size));
      if (!dropped[dim])
        indices.push_back(index);
    }
    Value inserted = tensor::ExtractOp::create(body, op.getSource(), indices);
    return SelectOp::create(body, isInside, inserted, old[0]);
  };
  return buildElementwise(builder, {}, op.getDest(), element);
}

namespace {

class Sinker {
public:
  void visit(Operation *op);
  /// Erases the original ops in `readers`, except those that are still used.
  void finish() {
    for (Operation *op : llvm::reverse(readers))
      if (op->use_empty())
        op->erase();
  }

private:
  bool isData(Value value) const {
    return readers.contains(value.getDefiningOp());
  }
  bool usesData(Operation *root) const {
    return root
        ->walk([&](Operation *op) {
          return WalkResult(failure(llvm::any_of(
              op->getOperands(), [&](Value value) { return isData(value); })));
        })
        .wasInterrupted();
  }
  /// Clones the readers that `root` depends on to the start of its body.
  void copyReaders(linalg::GenericOp root);
  void sinkInto(linalg::GenericOp op);
  void wrapCheck(Operation *op);

  /// The scalar ops that read a tensor, or depend on one that does.
  SetVector<Operation *> readers;
};

} // namespace

void Sinker::copyReaders(linalg::GenericOp root) {
  SetVector<Operation *> needed;
  auto addProducers = [&](Operation *op) {
    for (Value value : op->getOperands())
      if (isData(value))
        needed.insert(value.getDefiningOp());
  };
  root->walk(addProducers);
  for (size_t done = 0; done < needed.size(); ++done)
    needed[done]->walk(addProducers);
  SmallVector<Operation *> ordered = llvm::to_vector(needed);
  llvm::sort(ordered, std::mem_fn(&Operation::isBeforeInBlock));
  OpBuilder builder = OpBuilder::atBlockBegin(root.getBody());
  IRMapping copies;
  for (Operation *op : ordered)
    builder.clone(*op, copies);
  root->walk([&](Operation *op) {
    for (OpOperand &operand : op->getOpOperands())
      operand.set(copies.lookupOrDefault(operand.get()));
  });
}

void Sinker::sinkInto(linalg::GenericOp op) {
  OpBuilder builder(op);
  for (OpOperand *input : op.getDpsInputOperands()) {
    if (!isData(input->get()))
      continue;
    op.getMatchingBlockArgument(input).replaceAllUsesWith(input->get());
    input->set(arith::ConstantOp::create(
        builder, op.getLoc(), builder.getZeroAttr(input->get().getType())));
  }
  copyReaders(op);
}

void Sinker::wrapCheck(Operation *op) {
  OpBuilder builder(op);
  sinkInto(linalg::GenericOp::create(
      builder, op->getLoc(), ValueRange(), ValueRange(), ArrayRef<AffineMap>(),
      ArrayRef<utils::IteratorType>(),
      [&](OpBuilder &body, Location loc, ValueRange) {
        body.clone(*op);
        linalg::YieldOp::create(body, loc, ValueRange());
      }));
}

void Sinker::visit(Operation *op) {
  if (auto generic = dyn_cast<linalg::GenericOp>(op))
    return sinkInto(generic);
  // The host runs it, and so needs its scalars.
  if (isa<flow::RunOp>(op))
    return;
  if (isa<OffsetSizeAndStrideOpInterface>(op)) {
    if (!usesData(op))
      return;
    linalg::GenericOp generic;
    if (auto extract = dyn_cast<tensor::ExtractSliceOp>(op))
      generic = gatherSlice(extract);
    else if (auto insert = dyn_cast<tensor::InsertSliceOp>(op))
      generic = selectSlice(insert);
    else
      return;
    op->replaceAllUsesWith(generic);
    op->erase();
    return sinkInto(generic);
  }
  bool extracts = op->walk([](tensor::ExtractOp) {
                      return WalkResult::interrupt();
                    }).wasInterrupted();
  if (op->hasTrait<OpTrait::IsTerminator>() || (!extracts && !usesData(op)) ||
      llvm::any_of(op->getResultTypes(), llvm::IsaPred<ShapedType>))
    return;
  if (!isMemoryEffectFree(op))
    wrapCheck(op);
  readers.insert(op);
}

namespace {
struct SinkScalars : dtensor::impl::SinkScalarsPassBase<SinkScalars> {
  void runOnOperation() override {
    func::FuncOp function = getOperation();
    if (failed(verifyStraightLine(function)))
      return signalPassFailure();
    Sinker sinker;
    for (Operation &op : llvm::make_early_inc_range(function.front()))
      sinker.visit(&op);
    sinker.finish();
  }
};
} // namespace
