//===- PlanMemory.cpp - One workspace for all temporary buffers -----------===//

#include "dtensor/Dialect/Compute/Transforms/Buffers.h"
#include "dtensor/Dialect/Compute/Transforms/Passes.h"
#include "dtensor/Runtime/ProgramABI.h"
#include "mlir/Dialect/Arith/IR/Arith.h"

#include <map>

namespace mlir::dtensor {
#define GEN_PASS_DEF_PLANMEMORYPASS
#include "dtensor/Dialect/Compute/Transforms/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;

namespace {
struct Temporary {
  memref::AllocOp alloc;
  /// The positions of the first and the last op that touch it.
  int64_t first = std::numeric_limits<int64_t>::max();
  int64_t last = 0;
  int64_t bytes = 0;
  int64_t offset = 0;
};
} // namespace

/// The allocations that are not results, in the order of their first use.
static SmallVector<Temporary> findTemporaries(func::FuncOp function) {
  DenseSet<Operation *> results;
  for (Value result : function.front().getTerminator()->getOperands())
    results.insert(getWholeAllocation(result));

  SmallVector<Temporary> temporaries;
  DenseMap<Value, size_t> owners;
  for (auto [position, op] : llvm::enumerate(function.front())) {
    if (auto alloc = dyn_cast<memref::AllocOp>(op)) {
      if (!results.contains(alloc)) {
        owners[alloc] = temporaries.size();
        temporaries.push_back({alloc});
      }
    } else if (auto view = dyn_cast<ViewLikeOpInterface>(op)) {
      if (auto it = owners.find(view.getViewSource()); it != owners.end())
        owners.try_emplace(view.getViewDest(), size_t{it->second});
    } else {
      op.walk([&, now = static_cast<int64_t>(position)](Operation *nested) {
        for (Value operand : nested->getOperands()) {
          if (auto it = owners.find(operand); it != owners.end()) {
            Temporary &temporary = temporaries[it->second];
            temporary.first = std::min(temporary.first, now);
            temporary.last = now;
          }
        }
      });
    }
  }
  llvm::sort(temporaries, [](const Temporary &a, const Temporary &b) {
    return a.first != b.first ? a.first < b.first
                              : a.alloc->isBeforeInBlock(b.alloc);
  });
  return temporaries;
}

/// Puts each buffer in the lowest gap that fits, which keeps reusing the bytes
/// that are still in cache. Returns the size of the workspace.
static int64_t assignOffsets(MutableArrayRef<Temporary> temporaries) {
  int64_t total = 0;
  std::map<int64_t, const Temporary *> live;
  for (Temporary &next : temporaries) {
    if (next.bytes == 0)
      continue;
    std::erase_if(live,
                  [&](auto entry) { return entry.second->last < next.first; });
    for (auto [offset, other] : live) {
      if (next.offset + next.bytes <= offset)
        break;
      next.offset = offset + other->bytes;
    }
    live[next.offset] = &next;
    total = std::max(total, next.offset + next.bytes);
  }
  return total;
}

namespace {
struct PlanMemory : dtensor::impl::PlanMemoryPassBase<PlanMemory> {
  void runOnOperation() override {
    func::FuncOp function = getOperation();
    if (failed(verifyStraightLine(function)))
      return signalPassFailure();
    SmallVector<Temporary> temporaries = findTemporaries(function);
    if (temporaries.empty())
      return;
    BufferBounds bounds(function);
    for (Temporary &temporary : temporaries) {
      FailureOr<int64_t> bytes = bounds.getMaxBytes(temporary.alloc);
      if (failed(bytes))
        return signalPassFailure();
      temporary.bytes = static_cast<int64_t>(
          llvm::alignTo(*bytes, DTENSOR_WORKSPACE_ALIGNMENT));
    }

    OpBuilder builder(function.getBody());
    Value workspace = memref::AllocOp::create(
        builder, function.getLoc(),
        MemRefType::get({assignOffsets(temporaries)}, builder.getI8Type()));
    for (Temporary &temporary : temporaries) {
      memref::AllocOp alloc = temporary.alloc;
      builder.setInsertionPoint(alloc);
      Value offset = arith::ConstantIndexOp::create(builder, alloc.getLoc(),
                                                    temporary.offset);
      alloc->replaceAllUsesWith(
          memref::ViewOp::create(builder, alloc.getLoc(), alloc.getType(),
                                 workspace, offset, alloc.getDynamicSizes()));
      alloc.erase();
    }
  }
};
} // namespace
