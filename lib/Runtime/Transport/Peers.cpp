//===- Peers.cpp - Joining and leaving the other ranks --------------------===//

#include "Transport/Peers.h"

#include "Support/Error.h"
#include "Support/Process.h"
#include "Transport/Bootstrap.h"

#include <algorithm>
#include <numeric>

using namespace dtensor::runtime;

using Clock = std::chrono::steady_clock;

static int checkedSize(int64_t size, int64_t rank) {
  if (size < 1 || size > Peers::maxSize)
    fail("a world has 1 to ", Peers::maxSize, " ranks, not ", size);
  if (rank < 0 || rank >= size)
    fail("a world of ", size, " ranks has no rank ", rank);
  return static_cast<int>(size);
}

static std::vector<int> ranksBelow(int size) {
  std::vector<int> ranks(size);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

Peers::Peers(const std::string &id, int64_t size, int64_t rank, Seconds timeout,
             const DTensorNetwork *callbacks, const DTensorStore *store)
    : size(checkedSize(size, rank)), rank(static_cast<int>(rank)),
      process(getProcessToken()), isRemote(size) {
  setTimeout(timeout);
  DTensorNetwork overTcp;
  if (store) {
    if (!store->set || !store->get)
      fail("a callback of the store is null");
    overTcp = sockets.emplace(*store, this->rank).getCallbacks();
    callbacks = &overTcp;
  }
  if (callbacks) {
    if (!callbacks->arrive || !callbacks->hasArrived || !callbacks->open ||
        !callbacks->send || !callbacks->receive || !callbacks->cancel)
      fail("a callback of the network is null");
    if (callbacks->rankNumbers)
      numbers.assign(callbacks->rankNumbers, callbacks->rankNumbers + size);
    if (callbacks->hostNames)
      hosts.assign(callbacks->hostNames, callbacks->hostNames + size);
  }
  join(id, callbacks);
}

Peers::~Peers() {
  leave();
  // A forked child has none of the network's threads, so it cannot join them.
  if (isInherited())
    std::ignore = network.release();
}

void Peers::setTimeout(Seconds newTimeout) {
  if (!(newTimeout.count() > 0))
    fail("the timeout must be positive, not ", newTimeout.count());
  timeout = newTimeout;
}

void Peers::checkDeadline(Clock::time_point start,
                          const std::string &awaited) const {
  if (isInterrupted())
    fail(nameOf(rank), " was interrupted");
  if (Clock::now() - start > getTimeout())
    fail(nameOf(rank), " timed out after ", getTimeout().count(),
         " s waiting for ", awaited);
}

void Peers::join(const std::string &id, const DTensorNetwork *callbacks) {
  Bootstrap bootstrap(id, file, [&, start = Clock::now()] {
    checkDeadline(start, "the first rank on its host");
  });
  enterDirectory();
  try {
    awaitArrivals(callbacks);
    if (callbacks && std::ranges::count(isRemote, true) > 0)
      openNetwork(*callbacks);
  } catch (const std::exception &error) {
    abort(error.what());
  }
}

void Peers::enterDirectory() {
  directory = file.map(reserve(sizeof(Directory)), sizeof(Directory));
  file.commit(0,
              offsetof(Directory, entries) + size * sizeof(Directory::Entry));

  int agreed = 0;
  if (!getDirectory().size.compare_exchange_strong(agreed, size) &&
      agreed != size)
    fail(nameOf(rank), " expects ", size, " ranks, but another expects ",
         agreed);
  Directory::Entry &self = getEntry(rank);
  if (self.state != State::Absent || !file.tryLock(rank))
    fail("another process has already joined as ", nameOf(rank));
  self.awaited = -1;
  self.pid = getpid();
  self.process = process;
  announce(State::Present);
}

/// Waits for all ranks, and finds out which are on other hosts. A rank enters
/// its host's directory before it calls `arrive`. So a rank that has arrived
/// but is not in our directory shares no memory with us, whatever its host's
/// name.
void Peers::awaitArrivals(const DTensorNetwork *callbacks) {
  if (callbacks && callbacks->arrive(callbacks->userData))
    fail(nameOf(rank), " cannot announce itself: ", lastError);
  std::vector<int32_t> arrived(size);
  auto isHere = [&](int peer) { return getEntry(peer).state != State::Absent; };
  auto hasJoined = [&](size_t index) {
    int peer = static_cast<int>(index);
    if (callbacks && !isHere(peer) && !arrived[peer] &&
        callbacks->hasArrived(callbacks->userData, peer, &arrived[peer]))
      fail(nameOf(rank), " cannot look for ", nameOf(peer), ": ", lastError);
    return arrived[peer] || isHere(peer);
  };
  awaitSlowly({ranksBelow(size), hasJoined, /*needsAll=*/true});
  for (int peer = 0; peer < size; ++peer)
    isRemote[peer] = !isHere(peer);
}

void Peers::openNetwork(const DTensorNetwork &callbacks) {
  std::set<int> remote;
  for (int peer = 0; peer < size; ++peer)
    if (isRemote[peer])
      remote.insert(peer);
  auto connect = [&, start = Clock::now()] {
    sockets->connect(remote,
                     [&](int peer) { checkDeadline(start, nameOf(peer)); });
  };
  if (sockets ? statusOf(connect) : callbacks.open(callbacks.userData))
    fail(nameOf(rank), " cannot connect to the other hosts: ", lastError);
  network = std::make_unique<Network>(
      callbacks,
      Network::Listener{[this] { wake({&rank, 1}); },
                        [this] { return getEntry(rank).awaited.load(); }});
  for (int peer : remote)
    network->addPeer(peer);
}

std::string Peers::nameOf(int peer) const {
  std::string name = concat("rank ", numberOf(peer));
  return isRemote[peer] && !hosts.empty() ? name + " on " + hosts[peer] : name;
}

size_t Peers::reserve(size_t bytes) {
  return std::exchange(reserved, reserved + SharedFile::roundUp(bytes));
}

void Peers::announce(State state) {
  getEntry(rank).state = state;
  wake(ranksBelow(size));
}

void Peers::stop(State state, const std::string &reason) {
  std::lock_guard lock(stopping);
  if (isStopped)
    return;
  stopReason = ownFailure.empty() ? reason : ownFailure;
  isStopped = true;
  stopReason.copy(getEntry(rank).abortReason,
                  sizeof(Directory::Entry::abortReason) - 1);
  announce(state);
  if (network)
    network->sayGoodbye(state == State::Aborted ? stopReason : "");
}

void Peers::handshakeOnFailure(const std::string &cause,
                               const std::function<void()> &handshake) {
  auto set = [&](const std::string &failure) {
    std::lock_guard lock(stopping);
    ownFailure = failure;
  };
  set(cause);
  statusOf(std::cref(handshake));
  set("");
}

Seconds Peers::getWaitLimit() {
  // During `handshakeOnFailure`, a short wait is enough: ranks that fail for
  // the same reason do so at about the same time.
  std::lock_guard lock(stopping);
  return ownFailure.empty() ? getTimeout() : std::min(getTimeout(), Seconds(5));
}

void Peers::abort(const std::string &reason) {
  if (!isInherited())
    stop(State::Aborted, reason);
  fail(reason);
}

void Peers::leave() {
  if (isInherited())
    return;
  stop(State::Left, nameOf(rank) + " has left");
  std::lock_guard lock(closing);
  if (network)
    network->close();
}

bool Peers::isInherited() const { return getProcessToken() != process; }

void Peers::checkCaller() const {
  if (size > 1 && isInherited())
    fail("a forked child, such as a DataLoader worker, cannot act as ",
         nameOf(rank), "; call the model from the process that made it");
  if (isHandlingInterrupt())
    fail("a signal's handler cannot run a program while ", nameOf(rank),
         " waits inside another; set a flag, and run it after the step");
}

void Peers::checkNotAborted() const {
  checkCaller();
  if (isStopped)
    fail("the ranks are out of step after an earlier failure: ", stopReason);
}

std::string Peers::describeAbsence(int peer) const {
  auto left = [&] { return nameOf(peer) + " has already left"; };
  auto failed = [&](const std::string &reason) {
    return nameOf(peer) + " failed: " + reason;
  };
  if (isRemote[peer]) {
    std::optional<Network::End> end = network->findEnd(peer);
    if (!end)
      return {};
    if (end->kind == Network::End::Kind::Lost)
      return concat(nameOf(rank), " lost its connection to ", nameOf(peer),
                    ", which may have died: ", end->reason);
    return end->kind == Network::End::Kind::Left ? left() : failed(end->reason);
  }
  const Directory::Entry &entry = getEntry(peer);
  // A rank takes its lock before it becomes Present, and holds it until after
  // it has stopped being Present. So if the lock is free between two readings
  // of Present, the process has ended without saying so.
  if (entry.state == State::Present && entry.process != process &&
      !file.isLockedByAnotherProcess(peer) && entry.state == State::Present)
    return concat(nameOf(peer), " (process ", entry.pid, ") died or exited");
  if (entry.state == State::Left)
    return left();
  return entry.state == State::Aborted ? failed(entry.abortReason) : "";
}

std::string Peers::findFailure() const {
  for (int peer = 0; peer < size; ++peer) {
    auto end = isRemote[peer] ? network->findEnd(peer) : std::nullopt;
    if (getEntry(peer).state == State::Aborted ||
        (end && end->kind == Network::End::Kind::Failed))
      return describeAbsence(peer);
  }
  return {};
}

std::string Peers::findAbsence() const {
  for (int peer = 0; peer < size; ++peer)
    if (std::string absence = describeAbsence(peer); !absence.empty())
      return absence;
  return {};
}
