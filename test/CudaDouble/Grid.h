//===- Grid.h - A kernel's threads, as fibers -------------------*- C++ -*-===//
//
// Blocks run one after another, and a block's threads each until they meet a
// barrier or a shuffle, all in seeded orders. Every access to memory is checked
// for bounds and alignment, and one to shared memory for races too.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_TEST_CUDADOUBLE_GRID_H
#define DTENSOR_TEST_CUDADOUBLE_GRID_H

#include "Memory.h"

#include <span>

namespace cuda_double {

/// A load or a store in a kernel's code.
struct AccessSite {
  uint32_t bytes, alignment;
  bool isWrite;
};

/// A kernel that has been retargeted to the host.
struct HostKernel {
  std::string name;
  /// Each parameter begins at a word of its own.
  void (*entry)(const uint64_t *arguments) = nullptr;
  std::vector<AccessSite> sites;
  /// Its variables within `getSharedMemory`.
  std::vector<Range> sharedVariables;
};

/// Larger than a block's shared memory, to leave gaps between variables.
std::span<std::byte> getSharedMemory();

void runGrid(const HostKernel &kernel, dim3 grid, dim3 block,
             const uint64_t *arguments, Footprint &footprint);

/// What a kernel calls in place of NVVM's intrinsics.
namespace hooks {

enum class Register : uint32_t { ThreadId, BlockSize, BlockId, GridSize };
enum class Shuffle : uint32_t { Index, Up, Down, Butterfly };

uint32_t readRegister(Register which, uint32_t dimension);
void access(uint32_t site, const void *address);
/// `site` tells one barrier in the code from another.
void barrier(uint32_t site);
/// As PTX's shfl.sync, whose operands are named mask, a, b and c.
uint32_t shuffle(Shuffle mode, uint32_t mask, uint32_t a, uint32_t b,
                 uint32_t c);
[[noreturn]] void trap();

} // namespace hooks
} // namespace cuda_double

#endif // DTENSOR_TEST_CUDADOUBLE_GRID_H
