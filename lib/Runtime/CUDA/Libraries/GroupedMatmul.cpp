//===- GroupedMatmul.cpp - Grouped matmuls through CUTLASS ----------------===//
//
// One kernel turns the groups' bounds into a table of matmuls, and another
// runs those in place. The host never learns their sizes, and rows that are in
// no group cost no arithmetic.
//
//===----------------------------------------------------------------------===//

#include "CUDA/Libraries/Matmul.h"
#include "CUDA/Plugins/Cutlass.h"

using namespace dtensor::runtime;

namespace {
struct CutlassCall {
  static constexpr auto kind = Command::Kind::Library;

  void issue(Words, cudaStream_t stream) const {
    static auto *run = reinterpret_cast<decltype(&dtensorCutlassMultiply)>(
        cuda::require("dtensorCutlassMultiply"));
    if (const char *problem = run(&matmul, stream))
      fail("CUTLASS failed: ", problem);
  }

  cutlass::GroupedMatmul matmul;
};
} // namespace

/// Turns c = a b into the same matmul on transposes: c^T = b^T a^T.
static void transpose(DTensorGemm &gemm) {
  std::swap(gemm.m, gemm.n);
  std::swap(gemm.a, gemm.b);
  for (DTensorMatrices *each : {&gemm.a, &gemm.b, &gemm.c})
    std::swap(each->rowStride, each->columnStride);
}

static bool suitsCutlass(const DTensorGroupedMatmul &call, int capability) {
  const DTensorGemm &gemm = call.gemm;
  // A group may begin at any index. Its start is aligned only if the grouped
  // dimension is the outer one in memory.
  auto isAligned = [](const DTensorMatrices &x, int64_t rows, int64_t columns,
                      int64_t type) {
    int64_t elements = x.batchStride | std::max(x.rowStride, x.columnStride) |
                       (x.columnStride == 1 ? columns : rows);
    uintptr_t bits =
        reinterpret_cast<uintptr_t>(x.data) | elements * getFloatBytes(type);
    return bits % cutlass::alignment == 0;
  };
  bool isARowMajor = gemm.a.columnStride == 1;
  bool isGroupedOutside =
      call.groupsRows ? isARowMajor : !isARowMajor && gemm.b.columnStride == 1;
  return capability >= 80 && getFloatBytes(gemm.elementType) == 2 &&
         gemm.k > 0 && isGroupedOutside && gemm.c.columnStride == 1 &&
         isAligned(gemm.a, gemm.m, gemm.k, gemm.elementType) &&
         isAligned(gemm.b, gemm.k, gemm.n, gemm.elementType) &&
         isAligned(gemm.c, gemm.m, gemm.n, call.resultType);
}

void dtensor::runtime::multiplyGroups(Queue &queue, DTensorGroupedMatmul call) {
  DTensorGemm &gemm = call.gemm;
  if (std::max({gemm.batch, gemm.m, gemm.n, gemm.k}) > INT32_MAX)
    fail("a grouped matmul cannot have a size of 2^31 or more");
  if (!call.groupsRows && gemm.c.columnStride != 1)
    transpose(gemm);

  DeviceScratch scratch(queue);
  int64_t groups = gemm.batch;
  kernels::GroupTable table{scratch.take<kernels::GroupTable::Sizes>(groups),
                            scratch.take<const void *>(groups),
                            scratch.take<const void *>(groups),
                            scratch.take<void *>(groups),
                            scratch.take<int64_t>(groups),
                            scratch.take<int64_t>(groups),
                            scratch.take<int64_t>(groups)};
  void *workspace = scratch.take(cutlass::workspaceBytes);
  if (!scratch.fits())
    fail("there is no scratch memory for ", groups, " groups");

  // The kernel has a warp check each row, and zero it if it is in no group. Few
  // rows need that, so a small grid is enough.
  Libraries &libraries = queue.getLibraries();
  int64_t rows = (call.groupsRows ? 1 : groups) * gemm.m;
  queue.launch(
      Kernel::PrepareGroups,
      std::min<int64_t>(countBlocks(std::max(groups, 32 * rows)),
                        8 * libraries.getMultiprocessors()),
      kernels::PrepareGroups{call, table, queue.getFrame().failedCheck});
  if (std::min({groups, gemm.m, gemm.n}) == 0)
    return;

  if (suitsCutlass(call, libraries.getCapability()))
    return queue.push(
        CutlassCall{{table, groups, gemm.elementType, call.resultType,
                     gemm.a.columnStride == 1, gemm.b.columnStride == 1,
                     libraries.getCapability(), libraries.getMultiprocessors(),
                     workspace}});
  auto [parameter, blocks] =
      describeOwnMatmul({gemm, call.resultType, nullptr, 0, 0}, table,
                        call.groupsRows ? ceilDiv(gemm.m, groups) : gemm.m);
  queue.launch(forType(Kernel::Multiply, gemm.elementType), blocks, parameter);
}
