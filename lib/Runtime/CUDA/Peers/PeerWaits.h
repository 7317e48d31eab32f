//===- PeerWaits.h - What the watchdog knows of waits -----------*- C++ -*-===//
//
// A kernel that waits for a peer never gives up by itself, since the work
// behind it would then run on unreduced data. It only says what it waits for.
// The watchdog times the wait, and ends it as it would abort an NCCL call. That
// also works for a graph that the caller launches without our knowing.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_RUNTIME_CUDA_PEERS_PEERWAITS_H
#define DTENSOR_LIB_RUNTIME_CUDA_PEERS_PEERWAITS_H

#include "CUDA/Peers/Inboxes.h"
#include "Core/Manifest.h"

namespace dtensor::runtime {

/// Any thread may call each method.
class PeerWaits {
public:
  explicit PeerWaits(const Peers &peers) : peers(peers) {}

  /// Watches a group from now on.
  void add(const Inboxes &inboxes);
  /// Returns DTensorFrame::firstSite for a program, whose sites are known here
  /// for as long as the caller keeps them.
  int64_t add(const std::shared_ptr<const std::vector<Site>> &sites);

  /// Reads what the kernels have said. Fails if a round has lasted longer than
  /// the world's timeout.
  void poll();
  /// Returns `failure`, followed by what a kernel was lately waiting for.
  std::string explain(const std::string &failure);
  /// Ends all waits, now and for ever.
  void stop();

private:
  using Clock = std::chrono::steady_clock;
  struct Group {
    const Inboxes *inboxes;
    /// The latest value of DTensorPeers::waiting that was not 0, when it was
    /// read, and how long its round had lasted by then.
    uint64_t report = 0;
    Clock::time_point reported = {};
    Seconds waited = {};
  };
  Site findSite(int64_t number) const;

  const Peers &peers;
  std::mutex mutex;
  std::vector<Group> groups;
  /// Keyed by their programs' `firstSite`.
  std::map<int64_t, std::weak_ptr<const std::vector<Site>>> programs;
  int64_t numSites = 0;
  bool isStopped = false;
};

} // namespace dtensor::runtime

#endif // DTENSOR_LIB_RUNTIME_CUDA_PEERS_PEERWAITS_H
