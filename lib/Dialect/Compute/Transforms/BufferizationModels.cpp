//===- BufferizationModels.cpp - Our ops, for One-Shot Bufferize ----------===//

#include "dtensor/Analysis/Buffers.h"
#include "dtensor/Dialect/Collective/IR/Collective.h"
#include "dtensor/Dialect/Compute/IR/LibraryOps.h"
#include "dtensor/Dialect/Compute/Transforms/Passes.h"
#include "dtensor/Dialect/Kernel/IR/Kernel.h"
#include "mlir/Dialect/Bufferization/IR/DstBufferizableOpInterfaceImpl.h"

using namespace mlir;
using namespace mlir::bufferization;
using namespace mlir::dtensor;

static bool isDenseBuffer(Value buffer) {
  return isDense(cast<MemRefType>(buffer.getType()));
}

/// Whether the compute op `op` can work on `buffer` as it is laid out.
static bool takesLayout(Operation *op, Value buffer) {
  if (compute::isLibraryOp(op))
    return cast<MemRefType>(buffer.getType()).isLastDimUnitStride();
  return !isa<compute::FallbackOp, compute::ConvolutionOp>(op) ||
         isDenseBuffer(buffer);
}

namespace {

/// An op that reads its tensor operands and returns none of them.
template <typename Model, typename OpT>
struct ReadingModel : BufferizableOpInterface::ExternalModel<Model, OpT> {
  bool bufferizesToMemoryRead(Operation *, OpOperand &,
                              const bufferization::AnalysisState &) const {
    return true;
  }
  bool bufferizesToMemoryWrite(Operation *, OpOperand &,
                               const bufferization::AnalysisState &) const {
    return false;
  }
  AliasingValueList
  getAliasingValues(Operation *, OpOperand &,
                    const bufferization::AnalysisState &) const {
    return {};
  }
};

/// Bufferizes a collective together with its wait, because the type of the
/// future between them changes.
template <typename OpT>
struct StartModel : ReadingModel<StartModel<OpT>, OpT> {
  LogicalResult bufferize(Operation *op, RewriterBase &rewriter,
                          const BufferizationOptions &options,
                          BufferizationState &state) const {
    auto start = cast<OpT>(op);
    auto wait = op->hasOneUse()
                    ? dyn_cast<collective::WaitOp>(*op->user_begin())
                    : nullptr;
    if (!wait || !llvm::is_contained(wait.getKept(), start.getInput()))
      return op->emitOpError("needs exactly one wait, which keeps its input");
    FailureOr<Value> buffer =
        getBuffer(rewriter, start.getInput(), options, state);
    if (failed(buffer))
      return failure();

    Location loc = op->getLoc();
    Value input =
        isDenseBuffer(*buffer) ? *buffer : copyToDense(rewriter, loc, *buffer);
    SmallVector<Value> sizes;
    for (auto [dim, size] :
         llvm::enumerate(start.getInput().getType().getShape()))
      if (ShapedType::isDynamic(size))
        sizes.push_back(memref::DimOp::create(rewriter, loc, input, dim));
    ShapedType tensor = start.getFuture().getType().getValueType();
    auto type = MemRefType::get(tensor.getShape(), tensor.getElementType());
    Value output = memref::AllocOp::create(rewriter, loc, type, sizes);
    Value future =
        OpT::create(rewriter, loc, TypeRange{collective::FutureType::get(type)},
                    ValueRange{input, output}, start.getProperties());

    rewriter.setInsertionPoint(wait);
    collective::WaitOp::create(rewriter, wait.getLoc(), future,
                               ValueRange{input, output});
    replaceOpWithBufferizedValues(rewriter, wait, output);
    rewriter.eraseOp(op);
    return success();
  }
};

struct WaitModel : ReadingModel<WaitModel, collective::WaitOp> {
  bool bufferizesToAllocation(Operation *, Value) const { return true; }
  LogicalResult bufferize(Operation *op, RewriterBase &,
                          const BufferizationOptions &,
                          BufferizationState &) const {
    return op->emitOpError("can only be bufferized with its collective");
  }
};

template <typename OpT>
struct ComputeModel
    : DstBufferizableOpInterfaceExternalModel<ComputeModel<OpT>, OpT> {
  bool bufferizesToMemoryRead(Operation *op, OpOperand &operand,
                              const bufferization::AnalysisState &) const {
    return isa<compute::ScatterOp>(op) || !cast<OpT>(op).isDpsInit(&operand);
  }

  LogicalResult bufferize(Operation *op, RewriterBase &rewriter,
                          const BufferizationOptions &options,
                          BufferizationState &state) const {
    Location loc = op->getLoc();
    SmallVector<Value> buffers, operands;
    for (OpOperand &operand : op->getOpOperands()) {
      if (!isa<ShapedType>(operand.get().getType())) {
        operands.push_back(operand.get());
        continue;
      }
      FailureOr<Value> buffer =
          getBuffer(rewriter, operand.get(), options, state);
      if (failed(buffer))
        return failure();
      buffers.push_back(*buffer);
      operands.push_back(takesLayout(op, *buffer)
                             ? *buffer
                             : copyToDense(rewriter, loc, *buffer));
    }
    OpT::create(rewriter, loc, TypeRange(), operands,
                cast<OpT>(op).getProperties())
        ->setDiscardableAttrs(op->getDiscardableAttrDictionary());

    size_t numResults = op->getNumResults();
    ArrayRef<Value> results = ArrayRef(buffers).take_back(numResults);
    for (auto [written, result] :
         llvm::zip_equal(ArrayRef(operands).take_back(numResults), results))
      if (written != result)
        memref::CopyOp::create(rewriter, loc, written, result);
    replaceOpWithBufferizedValues(rewriter, op, results);
    return success();
  }
};

/// Bufferizes the operands of a dispatch. Its body stays on tensors.
struct DispatchModel
    : DstBufferizableOpInterfaceExternalModel<DispatchModel,
                                              kernel::DispatchOp> {
  bool bufferizesToMemoryRead(Operation *op, OpOperand &operand,
                              const bufferization::AnalysisState &) const {
    return cast<kernel::DispatchOp>(op).reads(operand);
  }
  bool bufferizesToElementwiseAccess(Operation *,
                                     const bufferization::AnalysisState &,
                                     ArrayRef<OpOperand *> operands) const {
    return kernel::areAccessedElementwise(operands);
  }
  bool hasTensorSemantics(Operation *op) const {
    return llvm::any_of(op->getOperandTypes(), llvm::IsaPred<TensorType>);
  }

  LogicalResult bufferize(Operation *op, RewriterBase &rewriter,
                          const BufferizationOptions &options,
                          BufferizationState &state) const {
    SmallVector<Value> buffers;
    for (Value operand : op->getOperands()) {
      FailureOr<Value> buffer = operand;
      if (isa<TensorType>(operand.getType()))
        buffer = getBuffer(rewriter, operand, options, state);
      if (failed(buffer))
        return failure();
      buffers.push_back(*buffer);
    }
    auto dispatch = cast<kernel::DispatchOp>(op);
    kernel::DispatchOp::create(rewriter, op->getLoc(), TypeRange(), buffers,
                               dispatch.getProperties())
        .getRegion()
        .takeBody(dispatch.getRegion());
    replaceOpWithBufferizedValues(
        rewriter, op, ArrayRef(buffers).take_back(op->getNumResults()));
    return success();
  }
};

} // namespace

template <template <typename> class Model, typename... OpTs>
static void attach(MLIRContext *context) {
  (OpTs::template attachInterface<Model<OpTs>>(*context), ...);
}

void dtensor::registerBufferizationModels(DialectRegistry &registry) {
  registry.addExtension(
      +[](MLIRContext *context, collective::CollectiveDialect *) {
        using namespace collective;
        attach<StartModel, AllReduceOp, AllGatherOp, ReduceScatterOp,
               AllToAllOp, PermuteOp>(context);
        WaitOp::attachInterface<WaitModel>(*context);
      });
  registry.addExtension(+[](MLIRContext *context, compute::ComputeDialect *) {
    using namespace compute;
    attach<ComputeModel, TopKOp, ScanOp, ScatterOp, GroupedMatmulOp,
           ConvolutionOp, AttentionOp, AttentionBackwardOp, FallbackOp>(
        context);
  });
  registry.addExtension(+[](MLIRContext *context, kernel::KernelDialect *) {
    kernel::DispatchOp::attachInterface<DispatchModel>(*context);
  });
}
