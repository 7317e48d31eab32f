//===- Launcher.h - Kernels, and the ops that launch them -------*- C++ -*-===//
//
// A generator describes the body of a kernel. The launcher decides which kernel
// that body goes into, and builds the `gpu.func` and the `gpu.launch_func`.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_CONVERSION_GPU_LAUNCHER_H
#define DTENSOR_LIB_CONVERSION_GPU_LAUNCHER_H

#include "GPU/Variants.h"
#include "Outline/HostBuilder.h"
#include "Outline/KernelTable.h"
#include "Outline/LaunchLog.h"

namespace mlir::dtensor {

class Launcher {
public:
  using Body = function_ref<void(DeviceBuilder &)>;

  /// Kernels go into a `gpu.module` for `targets`, which is added to `module`.
  Launcher(ModuleOp module, ArrayRef<Attribute> targets, HostBuilder &host,
           KernelContext &context, LaunchLog &log)
      : host(host), context(context), log(log), module(module),
        targets(targets) {}

  /// Builds a kernel for each of `variants`, and emits host code that launches
  /// the applicable one on the compute stream, unless it has no work.
  void launch(const KernelVariants &variants, Body body);

  /// Calls the library for `gemm`, and notes that in the log.
  program::MatmulOp matmul(const Gemm &gemm, Value bias = {},
                           Activation activation = Activation::None);

  /// Merges the launches that `emit` makes, which must be independent, into one
  /// with blocks of `threads`. Each body gets its own range of the blocks.
  ///
  /// A body is launched by itself if it needs another block size, or if the
  /// host launches it in a branch or a loop.
  void sideBySide(int64_t threads, function_ref<void()> emit);
  /// False inside `sideBySide`, where launches have no order. A generator that
  /// needs one launch to follow another then uses `inOrder`.
  bool allowsSecondLaunch() const { return !shared; }
  /// Makes the launches of `emit` one after the other, even in `sideBySide`.
  void inOrder(function_ref<void()> emit);

  /// Emits a `program.radix_sort`, whose operands these are.
  void sortScratch(const Size &count, int64_t wordBytes, Value firstBit,
                   Value endBit);

  HostBuilder &host;
  KernelContext &context;
  LaunchLog &log;
  /// Describes the op that is being emitted, and gives its kernels their name.
  Launch work;

private:
  /// One variant of a body, which is not in a kernel yet.
  struct Part {
    std::unique_ptr<Block> code;
    /// The host's values for its first block, which is null if it has the
    /// launch to itself, for the number of its blocks, and for those that have
    /// work.
    Value firstBlock, grid, blocks;
    int64_t threads;
    KernelVariant variant;
    bool canShare;
    Launch work;
    /// The sizes of the shared memories that it uses.
    SmallVector<int64_t> sharedBytes;
  };
  using Parts = SmallVector<Part, 1>;

  /// What one launch runs. `isFast` chooses between the two lists; if it is
  /// null, only `general` is used.
  struct Choice {
    Parts general, fast;
    Value isFast;
  };
  /// The launch that `sideBySide` is collecting, and the host's block for it.
  struct SharedLaunch : Choice {
    int64_t threads;
    Block *place;
  };

  Part build(KernelVariant variant, Body body,
             std::optional<GridShare> share = {});
  /// Appends `body` to the shared launch, or returns false if it does not fit.
  bool join(const KernelVariants &variants, Body body);
  void emitLaunch(Choice &choice);
  /// Makes the kernel for `parts`, and returns a launch of it. `isChosen` is
  /// the host's condition for that launch, or null if there is no other.
  Operation *emitVariant(Parts &parts, Value isChosen);
  Block *getDeviceCode();
  LLVM::GlobalOp getSharedMemory(int64_t bytes);

  ModuleOp module;
  ArrayRef<Attribute> targets;
  KernelTable kernels;
  Block *deviceCode = nullptr;
  /// The globals for shared memory, by their size in bytes.
  DenseMap<int64_t, LLVM::GlobalOp> sharedMemories;
  SharedLaunch *shared = nullptr;
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_GPU_LAUNCHER_H
