//===- DeviceBuilder.h - The code of one GPU thread -------------*- C++ -*-===//
//
// Extends CodeBuilder for GPU kernels: it distributes work over blocks and
// threads, and combines values across threads. Grids and blocks have one
// dimension.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_CONVERSION_GPU_DEVICEBUILDER_H
#define DTENSOR_LIB_CONVERSION_GPU_DEVICEBUILDER_H

#include "Codegen/NestBuilder.h"

namespace mlir::dtensor {

inline constexpr int64_t warpSize = 32, usualThreads = 256;
/// The widest access that a thread can make.
inline constexpr int64_t vectorBytes = 16;
/// The largest grid, which is many times what any device runs at once. A kernel
/// with more work uses a grid-stride loop.
inline constexpr int64_t maxBlocks = 1 << 16;

/// The value of `size` that kernels are tuned for. A dynamic size is assumed to
/// be large.
int64_t guess(const Size &size);

/// The least power of two that is at least `count`, clamped to [`low`, `high`].
int64_t fitPowerOfTwo(int64_t count, int64_t low, int64_t high);

/// Into how many parts to divide each item of work: the least of the host's
/// `limits`, or 1 if that is below `least`.
Size countParts(CodeBuilder &host, ArrayRef<Value> limits, int64_t least = 2);

/// The assumptions under which one variant of a kernel is generated.
struct KernelVariant {
  /// The vector width: a thread accesses this many consecutive, aligned
  /// elements at once.
  int64_t lanes = 1;
  /// Whether all iteration counts fit in 32 bits.
  bool has32BitIndices = false;
  /// The most threads in a block, where the kernel is free to choose.
  int64_t maxThreads = usualThreads;
  /// How many blocks must fit in a multiprocessor's registers.
  int32_t minBlocks = 1;
};

/// How a block is divided into thread groups. The `size` threads of a group
/// share one item of work. Both counts are powers of two.
struct ThreadGroups {
  /// Chooses the groups for `rows` rows, each of which takes `steps` steps.
  static ThreadGroups forRows(int64_t rows, int64_t steps,
                              int64_t maxThreads = usualThreads);
  /// Chooses interleaved groups for `columns` items that are adjacent in
  /// memory.
  static ThreadGroups forColumns(int64_t columns, int64_t steps,
                                 int64_t maxThreads = usualThreads);
  int64_t getThreads() const { return size * perBlock; }
  /// How many adjacent threads it takes to hold whole groups.
  int64_t getSpan() const { return areInterleaved ? getThreads() : size; }

  int64_t size = 1;
  int64_t perBlock = 1;
  /// If true, adjacent threads are in different groups, and each warp has
  /// threads of `perBlock` groups. If false, a group's threads are adjacent.
  bool areInterleaved = false;
};

/// The place of a body in a launch that it shares with others. The block size
/// is then given, and a block holds as many thread groups as fit.
struct GridShare {
  int64_t threads;
  /// The body's first block, as a value of the host.
  Value firstBlock;
};

/// Builds the index of the running block, counted from the i64 `first`.
Value getBlockIndex(CodeBuilder &builder, Value first);

/// What a thread knows about its place in a thread group.
struct GroupLane {
  /// The item that the group works on, and its index among the groups that
  /// share that item.
  Value item, part;
  /// The thread's index within its group.
  Value index;
  /// False in the surplus groups of the last block. They have no item, but must
  /// still take part in the block's barriers and shuffles.
  Value isActive;
};

class DeviceBuilder : public CodeBuilder {
public:
  using Combiner = function_ref<Value(size_t index, Value, Value)>;
  using Step =
      function_ref<Values(const Position &, const Lanes &, ValueRange state)>;

  /// Starts at the insertion point of `kernel`. Values that `host` builds
  /// become the kernel's arguments.
  DeviceBuilder(const CodeBuilder &kernel, CodeBuilder &host,
                KernelVariant variant,
                function_ref<LLVM::GlobalOp(int64_t bytes)> getSharedMemory,
                std::optional<GridShare> share);

  /// Lets the next kernel start, and waits for the earlier ones, which may
  /// still be running.
  void beginKernel();
  /// Moves that wait to the insertion point, which every thread must reach. The
  /// code before it must not store to device memory, and may only load what the
  /// program never writes.
  void waitForInputs();
  Operation *getWait() const { return wait; }

  Value roundTo(Value value, Type element) override;
  Value load(Value address, Type element, int64_t lanes = 1,
             Value mask = {}) override;
  void store(Value value, Value address, Type element,
             Value mask = {}) override;
  Value extract(Value value, int64_t lane);
  /// Builds the vector of `scalars`.
  Value pack(ValueRange scalars);
  /// Loads four i32 that no op of the program writes, and that the kernel reads
  /// only once. They bypass the L1 cache, and L2 fetches their neighbours too.
  Value loadConstantOnce(Value address);
  /// PTX's `mma.m16n8k16` on bf16 or f16, which needs sm_80. It returns this
  /// thread's part of `a * b + c`. `a` is 4 i32, `b` 2 i32 and `c` 4 f32. All
  /// threads of a warp must reach it.
  Values multiplyOnTensorCores(Type element, ValueRange a, ValueRange b,
                               ValueRange c);

  /// A kernel consists of exactly one call of `forEachThread` or
  /// `forEachThreadGroup`, which determines its grid and block sizes.
  void forEachThread(const Size &count, function_ref<void(Value index)> body);
  /// Gives each of `items` to `parts` thread groups.
  void forEachThreadGroup(const ThreadGroups &groups, const Size &items,
                          const Size &parts,
                          function_ref<void(const GroupLane &)> body);
  /// The number of blocks that have work, as a value of the host.
  Value getBlocks() const { return blocks; }
  int64_t getThreads() const {
    return share ? std::max(share->threads, groups.getSpan())
                 : groups.getThreads();
  }
  /// Whether the body that has been built works with the block size of its
  /// share. One that lays out shared memory itself needs its own block size.
  bool fitsShare() const {
    return share && getThreads() == share->threads &&
           (!hasOwnSharedMemory || groups.getThreads() == share->threads);
  }
  /// The thread's index in its block, as an i64.
  Value getThread();
  int64_t getLanes() const { return variant.lanes; }
  int64_t getMaxThreads() const { return variant.maxThreads; }

  /// Advances `position` to the iteration of `loops` whose linear index is
  /// `flat`.
  Position locate(ArrayRef<Loop> loops, Position position, Value flat);
  /// Returns `loops` with the last one taking a chunk of `width` iterations at
  /// a time.
  SmallVector<Loop> makeChunks(ArrayRef<Loop> loops, int64_t width);
  /// Runs `body` on the chunks `first`, `first + step`, and so on, up to `end`
  /// or else to the last. A chunk is one vector if the variant has `width`
  /// lanes, and otherwise a scalar loop.
  Values emitChunkLoop(ArrayRef<Loop> loops, int64_t width,
                       const Position &start, Value first, Value step,
                       ValueRange state, Step body, Value end = {});

  /// Returns the address of `bytes` of shared memory. Calls with equal sizes
  /// return the same memory.
  Value getShared(int64_t bytes);
  /// All threads of a block must reach `barrier` and the two functions after
  /// it.
  void barrier();
  /// An all-reduce of `values` within each group. All its threads get the same
  /// bits.
  Values combineLanes(Values values, Combiner combine);
  /// Returns `value` from the warp's lane whose index differs from this one's
  /// in the bits of the i64 `mask`.
  Value shuffle(Value value, Value mask);
  /// An exclusive scan within each group. Returns the combination of the values
  /// of the threads before this one, and that of all.
  std::pair<Value, Value>
  scanThreadGroup(Value value, Value identity,
                  function_ref<Value(Value, Value)> combine);
  /// A butterfly shuffle: returns `value` from the warp's lane whose index
  /// differs from this one's in the bit `distance`.
  Value shuffle(Value value, int64_t distance);

private:
  Value narrow(Value index);
  Value widen(Value index);
  /// The quotient and the remainder.
  std::pair<Value, Value> divide(Value a, Value b);
  Values stride(Value first, Value end, Value step, ValueRange state,
                function_ref<Values(Value index, ValueRange state)> body);
  Value loadLanes(Value address, Type element, int64_t lanes, Value mask);
  /// For each of `values`, returns the value that the same lane has in each
  /// warp of its group.
  SmallVector<Values> exchangeWarps(ValueRange values);

  CodeBuilder &host;
  KernelVariant variant;
  function_ref<LLVM::GlobalOp(int64_t)> getSharedMemory;
  std::optional<GridShare> share;
  bool hasOwnSharedMemory = false;
  ThreadGroups groups;
  Value blocks;
  Operation *wait = nullptr;
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_GPU_DEVICEBUILDER_H
