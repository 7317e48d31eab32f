//===- PeerWaits.cpp - What the watchdog knows of waits -------------------===//

#include "CUDA/Peers/PeerWaits.h"

#include <algorithm>

using namespace dtensor::runtime;
using namespace std::chrono_literals;

/// A kernel that waits reports far more often than this. A longer gap means
/// that the wait has ended, or that the job was suspended.
static constexpr Seconds longestGap = 1s;

void PeerWaits::add(const Inboxes &inboxes) {
  std::lock_guard lock(mutex);
  groups.push_back({&inboxes});
  inboxes.getSignals().stop = isStopped;
}

int64_t PeerWaits::add(const std::shared_ptr<const std::vector<Site>> &sites) {
  std::lock_guard lock(mutex);
  std::erase_if(programs, [](auto &each) { return each.second.expired(); });
  // A report has 32 bits for its site and its sender.
  if (numSites + std::ssize(*sites) > UINT32_MAX / DTENSOR_MAX_PEERS)
    numSites = 0;
  programs[numSites] = sites;
  return std::exchange(numSites, numSites + std::ssize(*sites));
}

void PeerWaits::poll() {
  std::lock_guard lock(mutex);
  for (Group &group : groups) {
    uint64_t report = group.inboxes->getSignals().waiting.exchange(0);
    if (!report)
      continue;
    Clock::time_point now = Clock::now();
    if (group.report && report >> 32 == group.report >> 32)
      group.waited += std::min<Seconds>(now - group.reported, longestGap);
    else
      group.waited = {};
    group.report = report;
    group.reported = now;
    if (group.waited > peers.getTimeout())
      fail(peers.nameOf(peers.getRank()), " timed out after ",
           peers.getTimeout().count(), " s waiting for a collective");
  }
}

Site PeerWaits::findSite(int64_t number) const {
  if (auto next = programs.upper_bound(number); next != programs.begin()) {
    const auto &[firstSite, sites] = *std::prev(next);
    if (auto alive = sites.lock())
      return dtensor::runtime::findSite(*alive, number - firstSite);
  }
  return dtensor::runtime::findSite({}, -1);
}

std::string PeerWaits::explain(const std::string &failure) {
  std::lock_guard lock(mutex);
  auto latest = std::ranges::max_element(groups, {}, &Group::reported);
  if (latest == groups.end() || Clock::now() - latest->reported > longestGap)
    return failure;
  uint32_t place = static_cast<uint32_t>(latest->report) - 1;
  const std::vector<int> &groupRanks = latest->inboxes->getGroupRanks();
  if (place % DTENSOR_MAX_PEERS >= groupRanks.size())
    return failure;
  Site site = findSite(place / DTENSOR_MAX_PEERS);
  return concat(
      failure, "; ",
      site.locate(concat(site.what, " was waiting for ",
                         peers.nameOf(groupRanks[place % DTENSOR_MAX_PEERS]),
                         " over peer memory")));
}

void PeerWaits::stop() {
  std::lock_guard lock(mutex);
  isStopped = true;
  for (const Group &group : groups)
    group.inboxes->getSignals().stop = 1;
}
