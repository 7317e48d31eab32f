//===- Launcher.h - Kernels, and the calls that launch them -----*- C++ -*-===//

#ifndef DTENSOR_LIB_CONVERSION_GPU_LAUNCHER_H
#define DTENSOR_LIB_CONVERSION_GPU_LAUNCHER_H

#include "GPU/Forms.h"
#include "Program/HostBuilder.h"
#include "Program/KernelTable.h"

namespace mlir::dtensor {

class Launcher {
public:
  using Body = function_ref<void(DeviceBuilder &)>;

  /// Kernels go into a `gpu.module` for `targets`, which is added to `module`.
  Launcher(ModuleOp module, ArrayRef<Attribute> targets, HostBuilder &host,
           Manifest &manifest, KernelContext &context, KernelTable &kernels)
      : host(host), context(context), module(module), targets(targets),
        manifest(manifest), kernels(kernels) {}

  /// Builds a kernel in each of `forms`, and launches the one that applies on
  /// the compute stream, unless it has no work.
  void launch(const Forms &forms, Body body);

  HostBuilder &host;
  KernelContext &context;

private:
  /// The arguments of dtensorLaunchKernel that differ between kernels.
  struct Call {
    Value kernel, blocks, threads, arguments, count;
  };
  /// Stack memory that launches share, by their number of arguments.
  using ArgumentArea = DenseMap<size_t, Value>;

  Call prepare(Form form, Body body, ArgumentArea &area);
  Block *getDeviceCode();
  LLVM::GlobalOp getSharedMemory(int64_t bytes);

  ModuleOp module;
  ArrayRef<Attribute> targets;
  Manifest &manifest;
  KernelTable &kernels;
  Block *deviceCode = nullptr;
  /// By their size in bytes.
  DenseMap<int64_t, LLVM::GlobalOp> sharedMemories;
  ArgumentArea generalArea, fastArea;
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_GPU_LAUNCHER_H
