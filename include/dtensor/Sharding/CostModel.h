//===- CostModel.h - What communication and computation cost ----*- C++ -*-===//
//
// The one model by which the compiler chooses layouts, plans reshardings,
// schedules collectives and estimates a step's time. It knows no IR, and a
// query is a few multiplications, so a search may ask it millions of times.
// Analysis/CostModels.h finds the model that is in force at a function.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_SHARDING_COSTMODEL_H
#define DTENSOR_SHARDING_COSTMODEL_H

#include "dtensor/Sharding/Step.h"

namespace mlir::dtensor {

/// What joins the ranks along a mesh axis. The first three are between GPUs,
/// and the others between CPU ranks.
enum class Link : uint8_t { NVLink, PCIe, Network, SharedMemory, Tcp };

/// The names of the links, such as "nvlink", in the order of `Link`.
llvm::ArrayRef<llvm::StringLiteral> getLinkNames();
llvm::StringRef stringifyLink(Link link);
std::optional<Link> symbolizeLink(llvm::StringRef name);

/// The estimated seconds of a collective.
struct Delay {
  double total() const { return latency + transfer; }

  double latency = 0, transfer = 0;
  /// Whether it goes over peer memory. It then runs on the compute stream, so
  /// no computation can hide it.
  bool isOverPeers = false;
};

struct CostModel {
  struct Axis {
    int64_t ranks;
    Link link;
    /// The seconds to start a collective, and the bytes that a rank sends in a
    /// second.
    double latency, bandwidth;
  };

  /// The target's defaults. `links` has an entry for each axis, or is empty.
  /// Then CPU ranks are taken to share one host, and GPUs to fill hosts of 8 on
  /// NVLink, in the order of their ranks.
  explicit CostModel(MeshShape mesh, bool isForGpu = false,
                     llvm::ArrayRef<Link> links = {});

  /// The time of a collective of `kind` over the mesh axes `group`, to which
  /// each rank gives `inputBytes`, by the faster of the two transports.
  ///
  /// A ring has the lowest of the axes' bandwidths and the sum of their
  /// latencies. A permute is a single hop, so it has the highest latency. Over
  /// peer memory, a rank sends twice the payload to each other rank.
  Delay getDelay(StepKind kind, llvm::ArrayRef<unsigned> group,
                 double inputBytes) const;
  /// The same for a ring, whether or not peer memory would be faster.
  Delay getRingDelay(StepKind kind, llvm::ArrayRef<unsigned> group,
                     double inputBytes) const;
  /// The most input bytes for which that collective fits in peer memory and is
  /// faster there than with NCCL. It is 0 if an axis is on the network, if the
  /// group has over 8 ranks, for a permute, and on the CPU.
  int64_t getPeerLimit(StepKind kind, llvm::ArrayRef<unsigned> group) const;

  /// The total of `getDelay`, given the bytes of a block; see `getBlockShape`.
  /// A step `isRelayed` if it sends what another collective has just received.
  /// Over peer memory that takes a launch, since no kernel lies between them.
  double seconds(StepKind kind, llvm::ArrayRef<unsigned> group,
                 double blockBytes, bool isRelayed = false) const;
  /// The time of `step`, at the tensor's typical shape.
  double seconds(const Layout &from, const Step &step, TensorOnMesh tensor,
                 bool isRelayed = false) const;

  /// The operations a second of a matmul whose inputs have `elementBytes`.
  double getFlops(int64_t elementBytes) const {
    return elementBytes > 2 ? f32Flops : flops;
  }
  /// The time of a matmul of `operations` that reads and writes `bytes`.
  double getMatmulSeconds(double operations, double bytes,
                          int64_t elementBytes) const {
    return std::max(operations / getFlops(elementBytes),
                    getMemorySeconds(bytes));
  }
  /// The time to read and write `bytes` in all, as a norm or a copy does.
  double getMemorySeconds(double bytes) const {
    return bytes / memoryBandwidth;
  }

  llvm::SmallVector<Axis, 4> axes;
  /// The seconds to start a collective over peer memory, if that may be used.
  std::optional<double> peerLatency;
  /// The speed of matmuls of 16-bit inputs, and of wider ones.
  double flops, f32Flops;
  double memoryBandwidth;
  /// Whether a rank computes while its collectives run.
  bool overlaps;
  /// The most bytes that scheduling may keep alive for longer.
  int64_t scheduleMemory;
  /// The most bytes that any buffer of a resharding may have. The source and
  /// target shards themselves are exempt.
  std::optional<int64_t> memoryLimit;
};

} // namespace mlir::dtensor

#endif // DTENSOR_SHARDING_COSTMODEL_H
