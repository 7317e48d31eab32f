//===- Regions.cpp - The manifest's records of regions --------------------===//
//
// NCCL's symmetric kernels read and write a peer's memory at this rank's own
// offsets, and check nothing. Ranks may have different programs, so the record
// of a registered region has a digest of how its size and the collectives'
// offsets follow from the sizes. The runtime registers the region only if all
// ranks have the same digest.
//
//===----------------------------------------------------------------------===//

#include "Outline/Regions.h"

#include "Program/Stages.h"
#include "dtensor/Analysis/Buffers.h"
#include "dtensor/Analysis/Sizes.h"
#include "dtensor/Dialect/Collective/IR/Collective.h"
#include "mlir/Dialect/MemRef/Utils/MemRefUtils.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/xxhash.h"

using namespace mlir;
using namespace mlir::dtensor;

namespace {
/// Stands for the ops that compute a value.
struct Digest {
  uint64_t hash = 0;
  /// Whether they depend on more than the sizes, such as on a coordinate.
  bool mayDifferByRank = false;
};

class Digester {
public:
  explicit Digester(func::FuncOp function) {
    for (auto [index, size] : llvm::enumerate(Sizes(function).getArguments()))
      known[size] = {index};
  }

  Digest get(Value value) {
    if (auto found = known.find(value); found != known.end())
      return found->second;
    Operation *op = value.getDefiningOp();
    if (!op)
      return {0, true};
    bool mayDiffer = isa<collective::CoordinateOp>(op) ||
                     op->getNumRegions() > 0 ||
                     !(isa<memref::AllocOp>(op) || isMemoryEffectFree(op));
    std::string text;
    llvm::raw_string_ostream os(text);
    os << op->getName() << op->getAttrDictionary() << value.getType()
       << cast<OpResult>(value).getResultNumber();
    for (Value operand : op->getOperands()) {
      Digest digest = get(operand);
      os << ' ' << digest.hash;
      mayDiffer |= digest.mayDifferByRank;
    }
    return known[value] = {llvm::xxh3_64bits(text), mayDiffer};
  }

private:
  DenseMap<Value, Digest> known;
};
} // namespace

/// Returns nothing if ranks with this very program could have different
/// offsets.
static std::optional<std::string> digestOffsets(memref::AllocOp region) {
  using namespace collective;
  auto function = region->getParentOfType<func::FuncOp>();
  Digester digester(function);
  std::string text = std::to_string(digester.get(region).hash);
  for (auto start : function.getOps<StartOpInterface>()) {
    // Only the rank itself touches the one block that it sends to a gather or
    // receives from a scatter. In place, that block's offset has the rank in
    // it.
    const std::pair<Value, bool> buffers[] = {
        {start.getInput(), isa<AllGatherOp>(*start)},
        {start.getOutput(), isa<ReduceScatterOp>(*start)}};
    for (auto [buffer, isOwnBlock] : buffers) {
      text += ' ';
      auto memory = dyn_cast_if_present<MemrefValue>(buffer);
      if (!memory || memref::skipViewLikeOps(memory).getDefiningOp() != region)
        continue;
      Digest digest = digester.get(buffer);
      if (digest.mayDifferByRank && !isOwnBlock)
        return std::nullopt;
      text += std::to_string(digest.hash);
    }
  }
  return llvm::utohexstr(llvm::xxh3_64bits(text));
}

static int64_t countReleases(memref::AllocOp alloc) {
  return llvm::count_if(alloc->getUsers(), llvm::IsaPred<memref::DeallocOp>);
}

bool dtensor::isRegion(memref::AllocOp alloc) {
  return alloc->hasAttr(registeredAttrName) || countReleases(alloc) > 0;
}

FailureOr<llvm::json::Object> dtensor::describeRegion(memref::AllocOp alloc) {
  llvm::json::Object record;
  if (alloc->hasAttr(registeredAttrName)) {
    if (countReleases(alloc) > 0)
      return alloc.emitError("a registered region cannot be released");
    if (std::optional<std::string> digest = digestOffsets(alloc))
      record["registered"] = *digest;
    return record;
  }
  auto function = alloc->getParentOfType<func::FuncOp>();
  if (countReleases(alloc) > 1 ||
      !isa<memref::DeallocOp>(findLifetimes(function).lookup(alloc).last))
    return alloc.emitError("this region is used after it has been released");
  record["stage"] = Stages(function).getRelease(alloc);
  return record;
}
