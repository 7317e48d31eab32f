//===- Launches.cpp - Kernel launches as calls into the runtime -----------===//

#include "Program/Patterns.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Utils/StaticValueUtils.h"

using namespace mlir;
using namespace mlir::dtensor;

/// Stores each of `arguments` in a word of its own, and returns their address.
static Value storeWords(AbiBuilder &host, ValueRange arguments,
                        unsigned slot = 0) {
  Value words = host.getArgumentArea(arguments.size() * sizeof(uint64_t), slot);
  for (auto [index, argument] : llvm::enumerate(arguments)) {
    Type type = argument.getType();
    // Clear the rest of the word, since the runtime compares whole words with
    // those of earlier runs.
    if (type.isIntOrFloat() && type.getIntOrFloatBitWidth() < 64)
      host.storeAt(words, index * sizeof(uint64_t), host.i64(0));
    host.storeAt(words, index * sizeof(uint64_t),
                 type.isInteger(1) ? host.toStorage(argument, type) : argument);
  }
  return words;
}

//===----------------------------------------------------------------------===//
// GPU
//===----------------------------------------------------------------------===//

/// Whether dtensorLaunchKernel can do what `op` asks for.
static bool isPlainLaunch(gpu::LaunchFuncOp op) {
  Value unused[] = {op.getGridSizeY(), op.getGridSizeZ(), op.getBlockSizeY(),
                    op.getBlockSizeZ()};
  return llvm::all_of(unused, isOneInteger) &&
         op.getGridSizeX().getType().isInteger(64) &&
         op->getNumResults() == 0 && op.getAsyncDependencies().empty() &&
         !op.getAsyncObject() && !op.hasClusterSize() &&
         !op.getDynamicSharedMemorySize() &&
         llvm::all_of(op.getKernelOperands().getTypes(), [](Type type) {
           return isa<LLVM::LLVMPointerType>(type) ||
                  (type.isIntOrFloat() && type.getIntOrFloatBitWidth() <= 64);
         });
}

/// Returns the arguments of dtensorLaunchKernel, after the runtime's handle.
static Values prepareLaunch(AbiBuilder &host, gpu::LaunchFuncOp op,
                            unsigned slot) {
  return {host.i64(host.manifest.addKernel(op.getKernelName())),
          op.getGridSizeX(), op.getBlockSizeX(),
          storeWords(host, op.getKernelOperands(), slot),
          host.i64(op.getNumKernelOperands())};
}

/// Whether all that `op` does is to choose between two launches.
static bool choosesVariant(scf::IfOp op) {
  return op.getNumResults() == 0 &&
         llvm::all_of(op->getRegions(), [](Region &branch) {
           if (branch.empty() || !llvm::hasNItems(branch.front(), 2))
             return false;
           auto launch = dyn_cast<gpu::LaunchFuncOp>(branch.front().front());
           return launch && isPlainLaunch(launch);
         });
}

/// Makes one call, whose arguments are selected. That keeps the host code free
/// of branches, which LLVM compiles much faster.
static void convertVariants(AbiBuilder &host, scf::IfOp op) {
  Values arguments =
      prepareLaunch(host, cast<gpu::LaunchFuncOp>(op.elseBlock()->front()), 0);
  Values ifTrue =
      prepareLaunch(host, cast<gpu::LaunchFuncOp>(op.thenBlock()->front()), 1);
  for (auto [argument, other] : llvm::zip_equal(arguments, ifTrue))
    argument =
        host.createOrFold<LLVM::SelectOp>(op.getCondition(), other, argument);
  host.callRuntime("dtensorLaunchKernel", arguments);
}

static bool isOnlyVariant(gpu::LaunchFuncOp op) {
  auto choice = dyn_cast<scf::IfOp>(op->getParentOp());
  return isPlainLaunch(op) && !(choice && choosesVariant(choice));
}

static void convertLaunch(AbiBuilder &host, gpu::LaunchFuncOp op) {
  host.callRuntime("dtensorLaunchKernel", prepareLaunch(host, op, 0));
}

//===----------------------------------------------------------------------===//
// CPU
//===----------------------------------------------------------------------===//

/// Returns a function with the signature DTensorKernel, which loads the
/// arguments of `op` from their words and calls its kernel.
static LLVM::LLVMFuncOp getUnpacker(AbiBuilder &host,
                                    program::ParallelCallOp op) {
  std::string name = (op.getKernel() + "_unpack").str();
  if (auto known = host.module.lookupSymbol<LLVM::LLVMFuncOp>(name))
    return known;
  CodeBuilder builder(op.getLoc(), host.module.getBody(),
                      host.module.getBody()->end());
  Type i64 = builder.getI64Type();
  auto function = LLVM::LLVMFuncOp::create(
      builder, name,
      LLVM::LLVMFunctionType::get(builder.getType<LLVM::LLVMVoidType>(),
                                  {builder.getPointerType(), i64, i64}),
      LLVM::Linkage::Internal);
  builder.setInsertionPointToStart(function.addEntryBlock(builder));
  Values arguments{function.getArgument(1), function.getArgument(2)};
  for (auto [index, type] : llvm::enumerate(op.getArgs().getTypes())) {
    Value word = builder.address(function.getArgument(0), i64,
                                 builder.i64(static_cast<int64_t>(index)));
    arguments.push_back(type.isInteger(1)
                            ? builder.load(word, type)
                            : LLVM::LoadOp::create(builder, type, word));
  }
  LLVM::CallOp::create(builder, TypeRange(), op.getKernelAttr(), arguments);
  LLVM::ReturnOp::create(builder, ValueRange());
  return function;
}

static void convertParallelCall(AbiBuilder &host, program::ParallelCallOp op) {
  host.callRuntime("dtensorParallelFor",
                   {LLVM::AddressOfOp::create(host, getUnpacker(host, op)),
                    storeWords(host, op.getArgs()), op.getIterations(),
                    op.getWork()});
}

void dtensor::addLaunchPatterns(ProgramPatterns &patterns) {
  patterns.add(convertVariants, choosesVariant);
  patterns.add(convertLaunch, isOnlyVariant);
  patterns.add(convertParallelCall);
}
