//===- Turns.cpp - Ranks that run in a seeded order -----------------------===//

#include "Peers/Turns.h"

#include "Api.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdlib>
#include <span>
#include <utility>
#include <vector>

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

using namespace cuda_double;
using Clock = std::chrono::steady_clock;

static constexpr int maxRanks = 64;
/// How long the others wait for a rank to use its turn.
static constexpr std::chrono::milliseconds patience(250);
/// A rank is stuck after this many turns in which no rank has advanced. In each
/// of them, a thread gets to see whether it should give up.
static constexpr int maxVainTurns = 16;

struct Turns::Board {
  struct Rank {
    int vainTurns = 0;
    /// Its host is elsewhere, or it waits for NCCL.
    bool isAway = false;
    /// It has run all that its host has enqueued.
    bool isIdle = false;
  };

  std::span<Rank> getRanks() { return std::span(ranks).first(numRanks); }
  void passTurn();

  int numRanks;
  std::mt19937_64 random;
  std::array<Rank, maxRanks> ranks = {};
  /// Whose turn it is, or -1 if it is anyone's.
  int holder = -1;
  int64_t stepsLeft = 0;
  bool isInStep = false, isDeadlocked = false;
  Clock::time_point idleSince = {};
};

namespace {
class FileLock {
public:
  explicit FileLock(int file) : file(file) { flock(file, LOCK_EX); }
  FileLock(const FileLock &) = delete;
  FileLock &operator=(const FileLock &) = delete;
  ~FileLock() { flock(file, LOCK_UN); }

private:
  int file;
};
} // namespace

/// Draws among the ranks that have tried least often since the last advance.
void Turns::Board::passTurn() {
  // Their hosts will now begin the next run together.
  if (std::ranges::all_of(getRanks(), &Rank::isIdle))
    ranks = {};
  std::vector<int> candidates;
  int least = INT32_MAX;
  for (int each = 0; each < numRanks; ++each) {
    const Rank &state = ranks[each];
    if (state.isAway || state.isIdle || state.vainTurns > least)
      continue;
    if (state.vainTurns < least)
      candidates.clear();
    least = state.vainTurns;
    candidates.push_back(each);
  }
  isDeadlocked |= std::ranges::all_of(getRanks(), [](const Rank &state) {
    return !state.isAway && state.vainTurns >= maxVainTurns;
  });
  holder = candidates.empty() ? -1 : candidates[random() % candidates.size()];
  static constexpr std::array<int64_t, 4> lengths = {1, 4, 32, INT64_MAX};
  stepsLeft = lengths[random() % lengths.size()];
  idleSince = Clock::now();
}

void Turns::join() {
  if (board)
    munmap(std::exchange(board, nullptr), sizeof(Board));
  if (path.empty())
    return;
  int numRanks = std::min(countDevices(), maxRanks);
  uint64_t seed = getSetting("CUDA_DOUBLE_SEED", 0);
  rank = currentDevice;
  file = dtensor::runtime::Descriptor(
      open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600));
  FileLock lock(file.get());
  bool isFirst = lseek(file.get(), 0, SEEK_END) == 0;
  void *memory = ftruncate(file.get(), sizeof(Board)) != 0
                     ? MAP_FAILED
                     : mmap(nullptr, sizeof(Board), PROT_READ | PROT_WRITE,
                            MAP_SHARED, file.get(), 0);
  require(memory != MAP_FAILED, cudaErrorInvalidValue, "cannot map ", path);
  board = static_cast<Board *>(memory);
  if (isFirst)
    (new (board) Board{numRanks, std::mt19937_64(seed)})->passTurn();
  getRandom().seed(seed * maxRanks + rank);
}

bool Turns::beginStep() {
  const char *setting = std::getenv("CUDA_DOUBLE_TURNS");
  if (path != (setting ? setting : "")) {
    path = setting ? setting : "";
    join();
  }
  if (!board)
    return true;
  FileLock lock(file.get());
  require(!board->isDeadlocked, cudaErrorLaunchTimeout,
          "deadlock: every rank polls memory that no kernel is left to write");
  board->ranks[rank].isAway = board->ranks[rank].isIdle = false;
  if (board->holder < 0) {
    board->passTurn();
  } else if (board->holder != rank && !board->isInStep &&
             Clock::now() - board->idleSince > patience) {
    board->ranks[board->holder].isAway = true;
    board->passTurn();
  }
  if (board->holder != rank)
    return false;
  return board->isInStep = true;
}

void Turns::endStep(Progress progress, bool hasWorkLeft) {
  if (!board)
    return;
  FileLock lock(file.get());
  board->isInStep = false;
  board->idleSince = Clock::now();
  if (progress == Progress::Polls) {
    ++board->ranks[rank].vainTurns;
  } else if (progress == Progress::Waits) {
    board->ranks[rank].isAway = true;
  } else {
    for (Board::Rank &state : board->getRanks())
      state.vainTurns = 0;
    board->ranks[rank].isIdle = !hasWorkLeft;
    if (std::exchange(givesWay, false))
      board->ranks[rank].vainTurns = 1;
    else if (hasWorkLeft && --board->stepsLeft > 0)
      return;
  }
  board->passTurn();
}
