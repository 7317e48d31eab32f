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

  /// Work for all the blocks of a kernel, whichever kernel that is.
  struct Prelude {
    /// Builds the work for a `grid` of blocks of `threads`. `items` is the
    /// host's count of what is to be done, which may be 0.
    std::function<void(DeviceBuilder &, Value items, Value grid,
                       int64_t threads)>
        build;
    /// The host's values for that count, and for a bound on it.
    Value items, mostItems;
    int64_t sharedBytes;
    Launch work;
    /// Whether the work may be done after `op`, which has effects on the host.
    std::function<bool(Operation *op)> mayFollow;
  };
  /// Has `work` done at this point of the program. It goes into the next
  /// kernel, between its wait for its inputs and its body. If that is too late
  /// or the kernel is too small, it gets a launch of its own.
  void addPrelude(Prelude work);
  /// Whether the next launch may get a prelude.
  bool hasPrelude();
  /// Gives the last prelude its own launch, unless a kernel has taken it.
  void flushPrelude();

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
    /// The op in `code` that waits for its inputs.
    Operation *wait;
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

  /// A prelude that no kernel has taken yet, and the host's op before it.
  struct PendingPrelude : Prelude {
    Operation *place;
  };

  Part build(KernelVariant variant, Body body,
             std::optional<GridShare> share = {});
  /// Appends `body` to the shared launch, or returns false if it does not fit.
  bool join(const KernelVariants &variants, Body body);
  /// The shared memory that a kernel of `parts` has, if it also needs `more`.
  static int64_t countSharedBytes(const Parts &parts, ArrayRef<int64_t> more);
  /// The host's condition for `parts` to be fit to run `work` first.
  Value canHost(const Parts &parts, const Prelude &work);
  void launchAlone(const Prelude &work);
  /// Returns the prelude that the launch of `choice` is to run, if any.
  std::optional<Prelude> takePrelude(const Choice &choice);
  void emitLaunch(Choice &choice);
  /// Makes the kernel for `parts`, and returns a launch of it. `isChosen` is
  /// the host's condition for that launch, or null if there is no other.
  Operation *emitVariant(Parts &parts, Value isChosen, const Prelude *first);
  Block *getDeviceCode();
  LLVM::GlobalOp getSharedMemory(int64_t bytes);

  ModuleOp module;
  ArrayRef<Attribute> targets;
  KernelTable kernels;
  Block *deviceCode = nullptr;
  /// The globals for shared memory, by their size in bytes.
  DenseMap<int64_t, LLVM::GlobalOp> sharedMemories;
  SharedLaunch *shared = nullptr;
  std::optional<PendingPrelude> prelude;
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_GPU_LAUNCHER_H
