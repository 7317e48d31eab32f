//===- ConvertProgram.cpp - From outlined ops to the program ABI ----------===//

#include "Codegen/BodyTranslator.h"
#include "Program/Patterns.h"
#include "dtensor/Analysis/Buffers.h"
#include "dtensor/Conversion/Passes.h"
#include "dtensor/Dialect/Compute/IR/Compute.h"
#include "dtensor/Dialect/DTensor/IR/Limits.h"
#include "dtensor/Dialect/Flow/IR/Flow.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlow.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Transforms/WalkPatternRewriteDriver.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_CONVERTPROGRAMPASS
#include "dtensor/Conversion/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;

LogicalResult ProgramPatterns::prepare(AbiBuilder &host, Operation *op) {
  auto isUnresolved = [](Value operand) {
    return isa<ShapedType>(operand.getType()) &&
           !operand.getDefiningOp<program::ViewOp>();
  };
  if (!host.hasFailed && llvm::any_of(op->getOperands(), isUnresolved)) {
    op->emitOpError("needs each buffer to come from a 'program.view'");
    host.hasFailed = true;
  }
  host.setInsertionPoint(op);
  host.setLoc(op->getLoc());
  return failure(host.hasFailed);
}

template <typename OpT, size_t Field>
static Value convertPointer(AbiBuilder &host, OpT) {
  return host.loadPointer(Field);
}

static Value convertFailedSite(AbiBuilder &host, program::FailedSiteOp) {
  return host.fieldAddress(offsetof(DTensorFrame, failedSite));
}

static Value convertBuffer(AbiBuilder &host, program::BufferOp op) {
  return host.loadElement(offsetof(DTensorFrame, buffers),
                          op.getPositionAttr().getInt(), op.getType());
}

static Value convertRegion(AbiBuilder &host, program::RegionOp op) {
  return host.loadElement(offsetof(DTensorFrame, regions),
                          op.getPositionAttr().getInt(), op.getType());
}

static Value convertSize(AbiBuilder &host, program::SizeOp op) {
  return host.loadElement(offsetof(DTensorFrame, sizes),
                          op.getPositionAttr().getInt(), op.getType());
}

static Value convertCoordinate(AbiBuilder &host, program::CoordinateOp op) {
  return host.loadElement(offsetof(DTensorFrame, coordinates),
                          op.getAxisAttr().getInt(), op.getType());
}

static Value convertFirstSite(AbiBuilder &host, program::FirstSiteOp op) {
  return host.load(host.fieldAddress(offsetof(DTensorFrame, firstSite)),
                   op.getType());
}

static Value convertSite(AbiBuilder &host, program::SiteOp op) {
  return host.i64(host.manifest.addSite(op.getLoc(), op.getMessage()));
}

static void convertBeginStage(AbiBuilder &host, program::BeginStageOp op) {
  host.callRuntime("dtensorBeginStage", host.i64(op.getStageAttr().getInt()));
}

static void dropLaunchInfo(AbiBuilder &, program::LaunchInfoOp) {}

static LogicalResult convertFallback(AbiBuilder &host, compute::FallbackOp op) {
  Value buffers = host.allocate(op->getNumOperands() * sizeof(DTensorBuffer));
  for (auto [index, operand] : llvm::enumerate(op->getOperands())) {
    View view = AbiBuilder::getView(operand);
    std::optional<DTensorElementType> type = getAbiType(view.element);
    if (!type || !isDense(cast<MemRefType>(operand.getType())))
      return op.emitError("cannot pass ")
             << operand.getType() << " to a fallback";
    Value shape = host.allocate(view.sizes.size() * sizeof(int64_t));
    for (auto [dim, size] : llvm::enumerate(view.sizes))
      host.storeAt(shape, dim * sizeof(int64_t), host.i64(size));
    size_t base = index * sizeof(DTensorBuffer);
    host.storeAt(buffers, base + offsetof(DTensorBuffer, data), view.pointer);
    host.storeAt(buffers, base + offsetof(DTensorBuffer, elementType),
                 host.i64(*type));
    host.storeAt(buffers, base + offsetof(DTensorBuffer, rank),
                 host.i64(std::ssize(view.sizes)));
    host.storeAt(buffers, base + offsetof(DTensorBuffer, shape), shape);
  }
  host.manifest.addFallback(op.getCallee());
  host.callRuntime("dtensorFallback",
                   {host.i64(op.getIdAttr().getInt()), buffers,
                    host.i64(op->getNumOperands())});
  return success();
}

static RewritePatternSet collectPatterns(AbiBuilder &host) {
  using namespace program;
  ProgramPatterns patterns(host);
  patterns.add(convertPointer<WorkspaceOp, offsetof(DTensorFrame, workspace)>);
  patterns.add(convertPointer<ConstantsOp, offsetof(DTensorFrame, constants)>);
  patterns.add(
      convertPointer<ScratchOp, offsetof(DTensorFrame, blasWorkspace)>);
  patterns.add(
      convertPointer<FailedCheckOp, offsetof(DTensorFrame, failedCheck)>);
  patterns.add(convertFailedSite);
  patterns.add(convertBuffer);
  patterns.add(convertRegion);
  patterns.add(convertSize);
  patterns.add(convertCoordinate);
  patterns.add(convertSite);
  patterns.add(convertFirstSite);
  patterns.add(convertBeginStage);
  patterns.add(dropLaunchInfo);
  patterns.add(convertFallback);
  addLaunchPatterns(patterns);
  addMatmulPatterns(patterns, host.manifest.isForGpu());
  addAttentionPatterns(patterns);
  if (host.manifest.isForGpu())
    addGpuLibraryPatterns(patterns);
  addNcclPatterns(patterns);
  return std::move(patterns.set);
}

/// Fails with a message if `op` does not fit the `entries` of its program's
/// manifest, or has a buffer that no call can describe.
static LogicalResult verifyFits(Operation *op, DictionaryAttr entries,
                                bool isForGpu) {
  using namespace program;
  auto verifyIndex = [&](uint64_t index, StringRef what,
                         ArrayRef<StringRef> keys) -> LogicalResult {
    size_t count = 0;
    for (StringRef key : keys)
      if (auto list = entries.getAs<ArrayAttr>(key))
        count += list.size();
    if (index < count)
      return success();
    return op->emitOpError("is out of range: the manifest has ")
           << count << " " << what;
  };
  if (auto buffer = dyn_cast<BufferOp>(op))
    return verifyIndex(buffer.getPosition(), "arguments and results",
                       {"arguments", "results"});
  if (auto region = dyn_cast<RegionOp>(op))
    return verifyIndex(region.getPosition(), "regions", {"regions"});
  if (auto size = dyn_cast<SizeOp>(op))
    return verifyIndex(size.getPosition(), "sizes", {"sizes"});
  if (auto coordinate = dyn_cast<program::CoordinateOp>(op))
    return verifyIndex(coordinate.getAxis(), "mesh axes", {"mesh"});
  if (auto peers = dyn_cast<PeersOp>(op)) {
    ArrayRef<int64_t> axes = peers.getAxes();
    if (axes.empty() || axes.front() < 0 ||
        llvm::adjacent_find(axes, std::greater_equal<>()) != axes.end())
      return op->emitOpError("needs the indices of mesh axes, in order");
    if (failed(verifyIndex(axes.back(), "mesh axes", {"mesh"})))
      return failure();
  }
  if (auto read = dyn_cast<flow::ReadOp>(op);
      read && !isa<LLVM::LLVMPointerType>(read.getAddress().getType()))
    return op->emitOpError("must read through a pointer");
  if (auto view = dyn_cast<ViewOp>(op)) {
    if (!isSupportedElement(view.getType().getElementType()))
      return op->emitOpError("has elements that a program cannot hold");
    return verifyLimits(op->getLoc(),
                        MemRefType::get(view.getStaticSizes(),
                                        view.getType().getElementType()));
  }
  if (isForGpu ? isa<ParallelCallOp>(op)
               : isa<gpu::LaunchFuncOp, ScratchOp, ArrivalsOp, FailedCheckOp,
                     PeersOp, FirstSiteOp, RecordEventOp, WaitEventOp,
                     OnCollectiveStreamOp, flow::ReadOp, flow::MeasuringOp>(op))
    return op->emitOpError("cannot be in a program for ")
           << (isForGpu ? "a GPU" : "the CPU");
  return success();
}

/// Fails with a message if `function` has an op that is not plain scalar code.
static LogicalResult verifyConverted(func::FuncOp function) {
  WalkResult walked = function.getBody().walk([](Operation *op) -> WalkResult {
    if (isa<func::ReturnOp, scf::IfOp, scf::ForOp, scf::WhileOp,
            scf::ConditionOp, scf::YieldOp>(op) ||
        isa_and_present<arith::ArithDialect, math::MathDialect,
                        LLVM::LLVMDialect>(op->getDialect()))
      return WalkResult::advance();
    return op->emitError("cannot convert '")
           << op->getName() << "' for this target";
  });
  return failure(walked.wasInterrupted());
}

namespace {
struct ConvertProgram : dtensor::impl::ConvertProgramPassBase<ConvertProgram> {
  void runOnOperation() override {
    FailureOr<OutlinedProgram> outlined = OutlinedProgram::find(getOperation());
    if (failed(outlined))
      return signalPassFailure();
    AbiBuilder host(*outlined);
    auto check = [&](Operation *op) -> WalkResult {
      return verifyFits(op, outlined->manifest.getEntries(),
                        host.manifest.isForGpu());
    };
    if (outlined->function.walk(check).wasInterrupted())
      return signalPassFailure();
    walkAndApplyPatterns(outlined->function, collectPatterns(host));
    eraseTriviallyDeadOps(outlined->function.getBody());
    if (host.hasFailed || failed(verifyConverted(outlined->function)))
      return signalPassFailure();
    host.finish();
    getOperation()->removeAttr(gpu::GPUDialect::getContainerModuleAttrName());
  }
};
} // namespace
