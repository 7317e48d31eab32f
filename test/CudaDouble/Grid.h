//===- Grid.h - A kernel's threads, as fibers -------------------*- C++ -*-===//
//
// Runs a kernel on the host, with a fiber for each thread of a block. Each
// thread runs until it reaches a barrier or a shuffle, or polls in vain, all in
// orders drawn from a seed. Every access to memory is checked for bounds and
// alignment, and accesses to shared memory also for races.
//
// The next block starts when those before have ended or poll, but only a few
// are resident at once. While ranks take turns, resident blocks are interleaved
// and a thread may stop at any atomic access.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_TEST_CUDADOUBLE_GRID_H
#define DTENSOR_TEST_CUDADOUBLE_GRID_H

#include "Memory.h"
#include "Scheduler.h"

#include <span>

namespace cuda_double {

/// A load or a store in a kernel's code.
struct AccessSite {
  uint32_t bytes, alignment;
  bool isWrite;
  /// ptxas may move a non-coherent load ahead of `griddepcontrol.wait`.
  bool ignoresWait = false;
  /// Whether it is atomic or volatile, and whether that holds across devices.
  bool isAtomic = false, isSystemAtomic = false;
};

/// A kernel that has been retargeted to the host.
struct HostKernel {
  std::string name;
  /// Runs one thread. Each of the kernel's parameters begins at a new word of
  /// `arguments`.
  void (*entry)(const uint64_t *arguments) = nullptr;
  std::vector<AccessSite> sites;
  /// Its variables within `getSharedMemory`.
  std::vector<Range> sharedVariables;
};

/// Returns the memory that stands for a block's shared memory. It is larger
/// than the real one, so that gaps between variables catch overruns.
std::span<std::byte> getSharedMemory();

struct LaunchConfig {
  std::shared_ptr<const HostKernel> kernel;
  dim3 grid, block;
  std::vector<uint64_t> arguments;
  int device;
};

/// Returns the function that runs the kernel as far as it can go. If
/// `footprint` has a `beforeWait`, the kernel has started early, and must wait.
Work::Poll startGrid(LaunchConfig config, Footprint &footprint);

/// What a kernel calls in place of NVVM's intrinsics.
namespace hooks {

enum class Register : uint32_t { ThreadId, BlockSize, BlockId, GridSize };
enum class Shuffle : uint32_t { Index, Up, Down, Butterfly };

uint32_t readRegister(Register which, uint32_t dimension);
void access(uint32_t site, const void *address);
/// Comes after `access` and before an atomic load or update.
void observe(uint32_t site, const void *address);
/// Comes after `access`, in place of an atomic store.
void store(void *address, uint32_t bytes, uint64_t value);
/// As PTX's fence.sys.
void fence();
/// `site` tells one barrier in the code from another.
void barrier(uint32_t site);
/// As PTX's shfl.sync, whose operands are named mask, a, b and c.
uint32_t shuffle(Shuffle mode, uint32_t mask, uint32_t a, uint32_t b,
                 uint32_t c);
/// As PTX's griddepcontrol.wait.
void waitForInputs();
/// As PTX's mma.m16n8k16 on bf16 or f16. `fragments` has a thread's four words
/// of A, its two of B and its four f32 of C, which the result replaces.
void multiplyMatrices(uint32_t isBFloat, uint32_t *fragments);
[[noreturn]] void trap();

} // namespace hooks
} // namespace cuda_double

#endif // DTENSOR_TEST_CUDADOUBLE_GRID_H
