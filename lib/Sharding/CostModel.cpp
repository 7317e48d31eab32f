//===- CostModel.cpp - What communication and computation cost ------------===//

#include "dtensor/Sharding/CostModel.h"

#include "dtensor/Runtime/PeerABI.h"
#include "llvm/ADT/STLExtras.h"

#include <array>
#include <cmath>

using namespace llvm;

namespace mlir::dtensor {

ArrayRef<StringLiteral> getLinkNames() {
  static constexpr std::array<StringLiteral, 5> names = {
      "nvlink", "pcie", "network", "shared_memory", "tcp"};
  return names;
}

StringRef stringifyLink(Link link) {
  return getLinkNames()[static_cast<size_t>(link)];
}

std::optional<Link> symbolizeLink(StringRef name) {
  for (auto [index, known] : enumerate(getLinkNames()))
    if (name == known)
      return static_cast<Link>(index);
  return std::nullopt;
}

/// The GPU's figures are published ones for NCCL on H100s, with PCIe 3 and
/// InfiniBand. Those for TCP are a guess at 10 Gb/s Ethernet.
static CostModel::Axis getDefaultAxis(int64_t ranks, Link link) {
  switch (link) {
  case Link::NVLink:
    return {ranks, link, 22e-6, 370e9};
  case Link::PCIe:
    return {ranks, link, 25e-6, 12e9};
  case Link::Network:
    return {ranks, link, 40e-6, 50e9};
  case Link::SharedMemory:
    return {ranks, link, 2e-6, 10e9};
  case Link::Tcp:
    return {ranks, link, 50e-6, 1e9};
  }
  llvm_unreachable("every link has its figures");
}

/// An axis stays within hosts if the blocks of consecutive ranks that it and
/// the later axes span do.
static Link assumeGpuLink(MeshShape mesh, size_t axis) {
  constexpr int64_t gpusPerHost = 8;
  bool staysInHost = mesh[axis] == 1 || product_of(mesh) <= gpusPerHost ||
                     gpusPerHost % product_of(mesh.drop_front(axis)) == 0;
  return staysInHost ? Link::NVLink : Link::Network;
}

CostModel::CostModel(MeshShape mesh, bool isForGpu, ArrayRef<Link> links)
    // The GPU's speeds were measured on an H100. On a CPU, a collective is
    // complete when its call returns, so nothing overlaps.
    : flops(isForGpu ? 790e12 : 1e11), f32Flops(isForGpu ? 50e12 : 1e11),
      memoryBandwidth(isForGpu ? 3.2e12 : 2e10), overlaps(isForGpu),
      scheduleMemory(isForGpu ? 1 << 29 : 1 << 20) {
  if (isForGpu)
    peerLatency = 3e-6;
  for (auto [axis, ranks] : enumerate(mesh)) {
    Link assumed = isForGpu ? assumeGpuLink(mesh, axis) : Link::SharedMemory;
    axes.push_back(
        getDefaultAxis(ranks, links.empty() ? assumed : links[axis]));
  }
}

namespace {
/// The figures of a collective, as functions of the bytes of a block.
struct Group {
  Group(const CostModel &model, StepKind kind, ArrayRef<unsigned> group);

  Delay overRing(double blockBytes) const {
    return {latency, ringSecondsPerByte * blockBytes};
  }
  Delay overFastest(double blockBytes) const {
    if (peerLimit == 0 || blockBytes > peerLimit)
      return overRing(blockBytes);
    return {peerLatency, peerSecondsPerByte * blockBytes, true};
  }

  double blocksPerInput = 1;
  double latency = 0, ringSecondsPerByte = 0;
  double peerLatency = 0, peerSecondsPerByte = 0, peerLimit = 0;
};
} // namespace

Group::Group(const CostModel &model, StepKind kind, ArrayRef<unsigned> group) {
  if (kind == StepKind::Local)
    return;
  bool isPermute = kind == StepKind::Permute;
  bool hasPeers = model.peerLatency && !isPermute;
  double ranks = 1, secondsPerByte = 0;
  for (unsigned index : group) {
    const CostModel::Axis &axis = model.axes[index];
    if (axis.ranks == 1)
      continue;
    ranks *= static_cast<double>(axis.ranks);
    latency =
        isPermute ? std::max(latency, axis.latency) : latency + axis.latency;
    secondsPerByte = std::max(secondsPerByte, 1 / axis.bandwidth);
    hasPeers &= axis.link == Link::NVLink || axis.link == Link::PCIe;
  }

  double blocksSent = isPermute ? 1 : ranks - 1;
  if (kind == StepKind::AllReduce)
    blocksSent = 2 * (ranks - 1) / ranks;
  else if (kind != StepKind::AllGather && !isPermute)
    blocksPerInput = ranks;
  ringSecondsPerByte = blocksSent * secondsPerByte;

  peerLatency = model.peerLatency.value_or(0);
  if (!hasPeers || ranks == 1 || latency <= peerLatency ||
      ranks > static_cast<double>(DTENSOR_MAX_PEERS))
    return;
  // Half of each 8-byte word is data.
  constexpr double slotBytes = 4 * DTENSOR_SLOT_WORDS;
  peerSecondsPerByte = 2 * (ranks - 1) * secondsPerByte;
  double breakEven =
      (latency - peerLatency) / (peerSecondsPerByte - ringSecondsPerByte);
  peerLimit = breakEven < slotBytes ? std::floor(breakEven) : slotBytes;
}

Delay CostModel::getDelay(StepKind kind, ArrayRef<unsigned> group,
                          double inputBytes) const {
  Group costs(*this, kind, group);
  return costs.overFastest(inputBytes / costs.blocksPerInput);
}

Delay CostModel::getRingDelay(StepKind kind, ArrayRef<unsigned> group,
                              double inputBytes) const {
  Group costs(*this, kind, group);
  return costs.overRing(inputBytes / costs.blocksPerInput);
}

int64_t CostModel::getPeerLimit(StepKind kind, ArrayRef<unsigned> group) const {
  Group costs(*this, kind, group);
  return static_cast<int64_t>(costs.peerLimit * costs.blocksPerInput);
}

double CostModel::seconds(StepKind kind, ArrayRef<unsigned> group,
                          double blockBytes, bool isRelayed) const {
  // This is about what LaunchTimes.cpp gives for an exchange by itself.
  constexpr double relayLaunch = 5e-6;
  Delay delay = Group(*this, kind, group).overFastest(blockBytes);
  return delay.total() + (isRelayed && delay.isOverPeers ? relayLaunch : 0);
}

double CostModel::seconds(const Layout &from, const Step &step,
                          TensorOnMesh tensor, bool isRelayed) const {
  auto bytes = static_cast<double>(tensor.elementBytes);
  tensor.shape = tensor.getTypicalShape();
  for (int64_t extent : getBlockShape(from, step, tensor))
    bytes *= static_cast<double>(extent);
  return seconds(step.kind, step.axes, bytes, isRelayed);
}

} // namespace mlir::dtensor
