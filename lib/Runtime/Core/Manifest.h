//===- Manifest.h - What a program says about itself ------------*- C++ -*-===//
//
// Each compiled program embeds a manifest, which is JSON that describes its
// mesh, its buffers and its calls. This is the parsed part of it that the
// runtime needs.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_RUNTIME_CORE_MANIFEST_H
#define DTENSOR_LIB_RUNTIME_CORE_MANIFEST_H

#include "dtensor/Runtime/ProgramABI.h"

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace dtensor::runtime {

/// A place in a program that can fail: a call of an import, or a check on the
/// data or the sizes.
struct Site {
  /// Returns a message such as "model.py:9:5: `problem` (in 'layers.0.mlp')".
  std::string locate(const std::string &problem) const;

  /// The import's name or the check's message, the path of the user's module,
  /// and the user's source line.
  std::string what, module, source;
};

/// Returns `sites[index]`, or a site called "the program" if the index is out
/// of range.
Site findSite(const std::vector<Site> &sites, int64_t index);

/// A size that the caller chooses for each run, from the range [low, high).
struct SymbolicSize {
  std::string name;
  int64_t low, high;
};

/// An argument or a result.
struct TensorRecord {
  /// Mesh axis `axis` shards dimension `dim`, in whole blocks of `blockExtent`
  /// elements. If several axes shard it, the lowest `order` is applied first.
  struct Split {
    size_t axis, dim;
    int64_t blockExtent, order;
  };

  std::string name;
  DTensorElementType elementType = DTENSOR_BOOL;
  size_t elementBytes = 0;
  /// The global shape. An extent that depends on the symbolic sizes is nullopt.
  std::vector<std::optional<int64_t>> shape;
  /// Sorted into the order in which they are applied.
  std::vector<Split> splits;
  /// The mesh axes along which it is neither sharded nor partial.
  std::vector<size_t> replicatedAxes;
  /// For a result that may be computed in place, the argument whose buffer it
  /// may share.
  std::optional<size_t> inPlaceOf;
  bool hasStage = false;
};

/// Scratch memory apart from the workspace; see Regions.h.
struct RegionRecord {
  int64_t bytes;
  bool hasStage;
  /// For a region that may be registered with NCCL, a digest of the offsets at
  /// which collectives use it. Otherwise empty.
  std::string offsets;
};

/// A sharded constant. From `offset` on, the constants have `bytes` for each
/// rank of a group along `axes`, in row-major order.
struct ConstantShards {
  size_t offset, bytes;
  std::vector<size_t> axes;
};

struct CollectiveRecord {
  /// `site.what` is the kind of collective, such as "all_reduce".
  Site site;
  std::string axes;
  size_t bytes;
  /// If it may go over peer memory, the most bytes that its exchange sends.
  std::optional<size_t> peerLimit = std::nullopt;
  /// How many starts, waits and exchanges come before that exchange.
  size_t peerStep = 0;
};

struct Manifest {
  /// Fails unless `text` is a consistent manifest of our format.
  static Manifest parse(const std::string &text);

  /// Whether any site is a check on the data, and not a call.
  bool hasChecks() const;

  bool calls(std::string_view import) const;

  size_t format = 0;
  bool isForGpu = false;
  /// The chips that it was compiled for. For "sm_80,sm_90", `capabilities` has
  /// 80 and 90.
  std::string chip;
  std::vector<int> capabilities;
  /// The extensions of the CPU that the code may use.
  std::vector<std::string> features;
  std::vector<int64_t> mesh;
  int64_t numRanks = 1;
  size_t numArguments = 0, numResults = 0;
  /// The arguments, then the results.
  std::vector<TensorRecord> tensors;
  std::vector<SymbolicSize> sizes;
  /// How many extents of the arguments and results depend on `sizes`.
  size_t numSymbolicExtents = 0;
  size_t workspaceBytes = 0, constantBytes = 0, numEvents = 0;
  /// In the order of their offsets. A GPU gets only its own shard of each.
  std::vector<ConstantShards> constantShards;
  std::vector<RegionRecord> regions;
  /// For each communicator that the program needs, the mesh axes that it spans.
  std::vector<std::vector<size_t>> groups;
  /// The indices of the groups whose small collectives may use peer memory.
  std::vector<size_t> peerGroups;
  std::vector<std::string> imports, kernels;
  std::vector<CollectiveRecord> collectives;
  std::vector<Site> sites;
  /// The conditions on the symbolic sizes that `dtensor_measure` checks.
  std::vector<Site> sizeChecks;
};

} // namespace dtensor::runtime

#endif // DTENSOR_LIB_RUNTIME_CORE_MANIFEST_H
