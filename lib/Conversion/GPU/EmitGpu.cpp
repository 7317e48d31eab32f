//===- EmitGpu.cpp - A program for an NVIDIA GPU --------------------------===//

#include "GPU/CublasLt.h"
#include "GPU/ThreadKernel.h"
#include "Program/LibraryCalls.h"
#include "Program/ProgramEmitter.h"
#include "dtensor/Conversion/Passes.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlowOps.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_EMITGPUPASS
#include "dtensor/Conversion/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;

/// Many times what any device runs at once.
static constexpr int64_t maxBlocks = 1 << 16;

/// The PTX version, times ten, that introduced each chip that CUDA 13 supports.
static constexpr std::pair<StringLiteral, int> chips[] = {
    {"sm_75", 70},  {"sm_80", 70},  {"sm_86", 71},  {"sm_87", 74},
    {"sm_89", 78},  {"sm_90", 78},  {"sm_100", 86}, {"sm_103", 88},
    {"sm_110", 90}, {"sm_120", 87}, {"sm_121", 88}};

namespace {

class GpuEmitter final : public ProgramEmitter {
public:
  GpuEmitter(func::FuncOp function, StringRef chip, ArrayRef<Attribute> targets)
      : ProgramEmitter(function, "gpu", chip), targets(targets), blas(host) {}

private:
  Block *getDeviceCode() {
    if (!device) {
      OpBuilder builder = OpBuilder::atBlockEnd(module.getBody());
      device = gpu::GPUModuleOp::create(builder, module.getLoc(),
                                        "dtensor_device_code",
                                        builder.getArrayAttr(targets));
    }
    return device.getBody();
  }

  Value getSharedMemory(CodeBuilder &builder, int64_t bytes) {
    LLVM::GlobalOp &memory = sharedMemories[bytes];
    if (!memory) {
      OpBuilder front = OpBuilder::atBlockBegin(getDeviceCode());
      memory = LLVM::GlobalOp::create(
          front, module.getLoc(),
          LLVM::LLVMArrayType::get(front.getI8Type(), bytes),
          /*isConstant=*/false, LLVM::Linkage::Internal,
          "shared_" + std::to_string(bytes), Attribute(), alignof(int64_t),
          static_cast<unsigned>(NVVM::NVVMMemorySpace::Shared));
    }
    return LLVM::AddressOfOp::create(builder, memory);
  }

  void launch(function_ref<LaunchShape(CodeBuilder &)> build) {
    LaunchShape shape{};
    KernelCall kernel = kernels.getOrCreate(
        getDeviceCode(), host.getLoc(),
        [&](CodeBuilder &builder) { shape = build(builder); });
    if (!kernel.function->hasAttr(NVVM::NVVMDialect::getKernelFuncAttrName())) {
      kernel.function->setAttr(NVVM::NVVMDialect::getKernelFuncAttrName(),
                               host.getUnitAttr());
      kernel.function->setAttr(
          NVVM::NVVMDialect::getMaxntidAttrName(),
          host.getDenseI32ArrayAttr(static_cast<int32_t>(shape.threads)));
      manifest.append("kernels", kernel.function.getName().str());
    }

    // The launch copies each argument from where its list points.
    while (argumentSlots.size() < kernel.arguments.size())
      argumentSlots.push_back(host.allocate(sizeof(int64_t)));
    Value &list = argumentLists[kernel.arguments.size()];
    if (!list)
      list = host.allocate(kernel.arguments.size() * sizeof(void *));
    for (auto [index, argument] : llvm::enumerate(kernel.arguments)) {
      Type type = argument.getType();
      host.storeAt(argumentSlots[index], 0,
                   type.isInteger(1) ? host.toStorage(argument, type)
                                     : argument);
      host.storeAt(list, index * sizeof(void *), argumentSlots[index]);
    }

    Value blocks = host.createOrFold<arith::CeilDivSIOp>(
        host.i64(shape.positions), host.i64(shape.positionsPerBlock));
    blocks = host.createOrFold<arith::MinSIOp>(blocks, host.i64(maxBlocks));
    // A dim3 is passed in two registers: x and y in one, and z in the other.
    Value yIsOne = host.i64(int64_t{1} << 32), z = host.i32(1);
    host.onlyIf(host.less(host.i64(0), blocks), [&] {
      host.call(
          "cudaLaunchKernel",
          {host.loadPointer(offsetof(DTensorFrame, kernels), kernel.number),
           host.add(blocks, yIsOne), z,
           host.add(host.i64(shape.threads), yIsOne), z, list,
           /*sharedMem=*/host.i64(0), getComputeStream()});
    });
  }

  void emitNest(const LoopNest &nest) override {
    launch([&](CodeBuilder &builder) {
      return emitThreadKernel(builder, *this, nest, [&](int64_t bytes) {
        return getSharedMemory(builder, bytes);
      });
    });
  }

  void emitPoints(ArrayRef<Loop> loops, size_t numAccesses,
                  PointBody body) override {
    launch([&](CodeBuilder &builder) {
      return emitThreadLoop(
          builder, loops, numAccesses,
          [&](const Position &position) { body(builder, position); });
    });
  }

  void reportIf(CodeBuilder &builder, Value hasFailed, Operation *op,
                StringRef message) override {
    if (&builder == &host)
      return host.recordFailureIf(host, hasFailed, op, message);
    cf::AssertOp::create(builder, op->getLoc(), builder.negate(hasFailed),
                         message);
  }

  void emitGemm(const Gemm &gemm) override { blas.emit(gemm); }
  bool handlesEmptyReduction() const override { return false; }

  LogicalResult emitLibraryOp(Operation *op) override {
    return emitLibraryCall(
        op, {host, *this, [&](const Gemm &gemm) { emitGemm(gemm); },
             [&](ArrayRef<Loop> loops, size_t numAccesses, PointBody body) {
               emitPoints(loops, numAccesses, body);
             }});
  }

  Value getComputeStream() {
    return host.loadPointer(offsetof(DTensorFrame, computeStream));
  }
  Value getEvent(int64_t index) {
    return host.loadPointer(offsetof(DTensorFrame, events), index);
  }

  // Each collective in flight has an event. It is recorded first on the compute
  // stream, for the input, and then on the collective stream, for the result. A
  // stream waits for the record that came last before the call.
  LogicalResult emitStart(collective::StartOpInterface start,
                          function_ref<LogicalResult(Value)> enqueue) override {
    if (!start->hasOneUse())
      return start.emitError("a collective needs exactly one wait");
    if (freeEvents.empty()) {
      freeEvents.push_back(numEvents++);
      manifest.set("events", numEvents);
    }
    Value event = getEvent(events[start] = freeEvents.pop_back_val());
    Value stream = host.loadPointer(offsetof(DTensorFrame, collectiveStream));
    host.call("cudaEventRecord", {event, getComputeStream()});
    host.call("cudaStreamWaitEvent", {stream, event, host.i32(0)});
    if (failed(enqueue(stream)))
      return failure();
    host.call("cudaEventRecord", {event, stream});
    return success();
  }

  void emitWait(collective::WaitOp wait) override {
    freeEvents.push_back(events.at(wait.getStart()));
    host.call("cudaStreamWaitEvent",
              {getComputeStream(), getEvent(freeEvents.back()), host.i32(0)});
  }

  LogicalResult verifyHostAccess(Operation *op) override {
    if (!op->walk([](memref::LoadOp) {
             return WalkResult::interrupt();
           }).wasInterrupted())
      return success();
    return op->emitError(
        "the host of a GPU program cannot read a tensor's elements; "
        "read them inside a linalg.generic");
  }

  ArrayRef<Attribute> targets;
  CublasLtEmitter blas;
  gpu::GPUModuleOp device;
  /// By their size in bytes.
  DenseMap<int64_t, LLVM::GlobalOp> sharedMemories;
  /// Stack memory that all launches share; the lists are by their length.
  SmallVector<Value> argumentSlots;
  DenseMap<size_t, Value> argumentLists;
  DenseMap<Operation *, int64_t> events;
  SmallVector<int64_t> freeEvents;
  int64_t numEvents = 0;
};

struct EmitGpu : dtensor::impl::EmitGpuPassBase<EmitGpu> {
  using Base::Base;

  void runOnOperation() override {
    SetVector<Attribute> targets;
    for (StringRef name : llvm::split(chip, ',')) {
      const auto *known =
          llvm::find_if(chips, [&](auto entry) { return entry.first == name; });
      if (known == std::end(chips)) {
        emitError(getOperation().getLoc(), "unknown chip '")
            << name << "'; use one of "
            << llvm::join(llvm::make_first_range(chips), ", ");
        return signalPassFailure();
      }
      targets.insert(NVVM::NVVMTargetAttr::get(
          &getContext(), /*optLevel=*/3, "nvptx64-nvidia-cuda", name,
          "+ptx" + std::to_string(known->second)));
    }
    func::FuncOp function = findProgram(getOperation()).value_or(nullptr);
    if (!function ||
        failed(GpuEmitter(function, chip, targets.getArrayRef()).run()))
      signalPassFailure();
  }
};

} // namespace
