//===- BufferizationModel.cpp - flow.run, for One-Shot Bufferize ----------===//

#include "dtensor/Analysis/Buffers.h"
#include "dtensor/Dialect/Flow/IR/Flow.h"
#include "dtensor/Dialect/Flow/Transforms/Passes.h"
#include "mlir/Dialect/Bufferization/IR/BufferizableOpInterface.h"

using namespace mlir;
using namespace mlir::bufferization;
using namespace mlir::flow;

/// The position of `operand` among the outs of its op, if it is one.
static std::optional<unsigned> findOut(OpOperand &operand) {
  auto run = cast<RunOp>(operand.getOwner());
  unsigned first = run->getNumOperands() - run.getOutputs().size();
  if (operand.getOperandNumber() < first)
    return std::nullopt;
  return operand.getOperandNumber() - first;
}

static bool isCarried(OpOperand &operand) {
  return cast<RunOp>(operand.getOwner()).isLoop() && findOut(operand);
}

namespace {
/// A loop updates its outs in place, and a branch allocates its results.
struct RunModel : BufferizableOpInterface::ExternalModel<RunModel, RunOp> {
  bool bufferizesToMemoryRead(Operation *, OpOperand &operand,
                              const bufferization::AnalysisState &) const {
    return isCarried(operand) || !findOut(operand);
  }
  bool bufferizesToMemoryWrite(Operation *, OpOperand &operand,
                               const bufferization::AnalysisState &) const {
    return isCarried(operand);
  }
  bool bufferizesToAllocation(Operation *op, Value) const {
    return !cast<RunOp>(op).isLoop();
  }
  AliasingValueList
  getAliasingValues(Operation *op, OpOperand &operand,
                    const bufferization::AnalysisState &) const {
    std::optional<unsigned> out = findOut(operand);
    if (!out || !isCarried(operand))
      return {};
    return {{op->getResult(*out), BufferRelation::Equivalent}};
  }

  LogicalResult bufferize(Operation *op, RewriterBase &rewriter,
                          const BufferizationOptions &options,
                          BufferizationState &state) const {
    auto run = cast<RunOp>(op);
    Location loc = op->getLoc();
    SmallVector<Value> operands, results;
    for (OpOperand &operand : op->getOpOperands()) {
      Value &passed = operands.emplace_back(operand.get());
      if (!isa<TensorType>(passed.getType()))
        continue;
      FailureOr<Value> buffer = getBuffer(rewriter, passed, options, state);
      if (failed(buffer))
        return failure();
      passed = *buffer;
      // A region function takes only buffers with no strides and no offset.
      if (findOut(operand) && !run.isLoop())
        passed = dtensor::allocateLike(rewriter, loc, passed);
      else if (!cast<MemRefType>(passed.getType()).getLayout().isIdentity())
        passed = dtensor::copyToDense(rewriter, loc, passed);
      if (findOut(operand))
        results.push_back(run.isLoop() ? *buffer : passed);
    }
    auto onBuffers = RunOp::create(rewriter, loc,
                                   TypeRange(run.getScalarResults().getTypes()),
                                   operands, run.getProperties());
    for (auto [written, result] :
         llvm::zip_equal(onBuffers.getOutputs(), results))
      if (written != result)
        memref::CopyOp::create(rewriter, loc, written, result);
    llvm::append_range(results, onBuffers.getResults());
    replaceOpWithBufferizedValues(rewriter, op, results);
    return success();
  }
};
} // namespace

void flow::registerBufferizationModel(DialectRegistry &registry) {
  registry.addExtension(+[](MLIRContext *context, FlowDialect *) {
    RunOp::attachInterface<RunModel>(*context);
  });
}
