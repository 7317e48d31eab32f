//===- Peers.cpp - Meeting and waiting for the other ranks ----------------===//

#include "Peers.h"

#include "Error.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>

#include <atomic>
#include <utility>

using namespace dtensor::runtime;
using namespace std::chrono_literals;

/// A wait spins, then lets other ranks have the core, then sleeps. Waking a
/// sleeper costs tens of microseconds, more than most waits last.
static constexpr auto spinTime = 3us, yieldTime = 500us;
/// How often a sleeper checks that its peer is alive.
static constexpr timespec sleepTime = {0, 100'000'000};

struct alignas(64) Peers::Member {
  /// The futex word: 1 while the rank sleeps or is about to.
  std::atomic<uint32_t> sleeping;
  std::atomic<State> state;
  pid_t process;
  char abortReason[500];
};

struct Peers::Directory {
  alignas(64) std::atomic<int> size;
  std::atomic<int> joined;
  Member members[maxSize];
};

Peers::Directory &Peers::getDirectory() const {
  return *reinterpret_cast<Directory *>(directory.get());
}

Peers::Member &Peers::getMember(int peer) const {
  return getDirectory().members[peer];
}

static int checkedSize(int64_t size, int64_t rank, Seconds timeout) {
  if (size < 1 || size > Peers::maxSize)
    fail("a world has 1 to ", Peers::maxSize, " ranks, not ", size);
  if (rank < 0 || rank >= size)
    fail("a world of ", size, " ranks has no rank ", rank);
  if (!(timeout.count() > 0))
    fail("the timeout must be positive, not ", timeout.count());
  return static_cast<int>(size);
}

Peers::Peers(const std::string &id, int64_t size, int64_t rank, Seconds timeout)
    : size(checkedSize(size, rank, timeout)), rank(static_cast<int>(rank)),
      timeout(timeout), file(id) {
  try {
    join();
  } catch (...) {
    file.unlink();
    throw;
  }
}

void Peers::join() {
  directory = file.map(reserve(sizeof(Directory)), sizeof(Directory));
  file.commit(0, offsetof(Directory, members) + size * sizeof(Member));

  int agreed = 0;
  if (!getDirectory().size.compare_exchange_strong(agreed, size) &&
      agreed != size)
    fail("rank ", rank, " expects ", size, " ranks, but another expects ",
         agreed);
  if (getMember(rank).state != State::Absent || !file.tryLock(rank))
    fail("another process has already joined as rank ", rank);

  // Unlinking comes first, so the name is gone when any rank returns.
  if (++getDirectory().joined == size)
    file.unlink();
  getMember(rank).process = getpid();
  announce(State::Present);
  for (int peer = 0; peer < size; ++peer)
    await(peer, timeout,
          [&] { return getMember(peer).state != State::Absent; });
}

Peers::~Peers() {
  // A forked child that drops its copy does not speak for the rank.
  if (abortReason.empty() && getMember(rank).process == getpid())
    announce(State::Left);
}

size_t Peers::reserve(size_t bytes) {
  return std::exchange(reserved, reserved + SharedFile::roundUp(bytes));
}

void Peers::announce(State state) {
  getMember(rank).state = state;
  for (int peer = 0; peer < size; ++peer)
    wake(peer);
}

void Peers::wake(int peer) {
  std::atomic<uint32_t> &sleeping = getMember(peer).sleeping;
  if (sleeping && sleeping.exchange(0))
    syscall(SYS_futex, &sleeping, FUTEX_WAKE, 1);
}

void Peers::abort(const std::string &reason) {
  if (abortReason.empty()) {
    abortReason = reason;
    reason.copy(getMember(rank).abortReason, sizeof(Member::abortReason) - 1);
    announce(State::Aborted);
  }
  fail(reason);
}

void Peers::checkNotAborted() const {
  if (!abortReason.empty())
    fail("the ranks are out of step after an earlier failure: ", abortReason);
}

std::string Peers::describeAbsence(int peer) const {
  const Member &member = getMember(peer);
  // A rank locks, announces that it is present, announces that it is not, and
  // unlocks: no lock between two readings of Present means that it was killed.
  if (member.state == State::Present && member.process != getpid() &&
      !file.isLockedByAnotherProcess(peer) && member.state == State::Present)
    return concat("rank ", peer, " (process ", member.process, ") died");
  if (member.state == State::Left)
    return concat("rank ", peer, " has already left");
  if (member.state == State::Aborted)
    return concat("rank ", peer, " failed: ", member.abortReason);
  return {};
}

std::string Peers::findFailure() const {
  for (int peer = 0; peer < size; ++peer)
    if (getMember(peer).state == State::Aborted)
      return describeAbsence(peer);
  return {};
}

std::string Peers::findAbsence() const {
  for (int peer = 0; peer < size; ++peer)
    if (std::string absence = describeAbsence(peer); !absence.empty())
      return absence;
  return {};
}

void Peers::awaitSlowly(int peer, Seconds limit, bool (*isReady)(void *),
                        void *condition) {
  auto elapsed = [start = std::chrono::steady_clock::now()] {
    return std::chrono::steady_clock::now() - start;
  };
  while (elapsed() < spinTime)
    if (isReady(condition))
      return;
  while (elapsed() < yieldTime) {
    sched_yield();
    if (isReady(condition))
      return;
  }

  std::atomic<uint32_t> &sleeping = getMember(rank).sleeping;
  while (true) {
    sleeping = 1;
    // A peer may send and then leave, so its data is looked for last.
    std::string absence = describeAbsence(peer);
    if (isReady(condition))
      break;
    if (!absence.empty())
      abort(absence);
    if (elapsed() > limit)
      abort(concat("rank ", rank, " timed out after ", limit.count(),
                   " s waiting for rank ", peer));
    syscall(SYS_futex, &sleeping, FUTEX_WAIT, 1, &sleepTime);
  }
  sleeping = 0;
}
