//===- Replay.cpp - Repeated runs as CUDA graphs --------------------------===//

#include "CUDA/Replay.h"

#include "CUDA/Nccl/GuardedNccl.h"

#include <algorithm>
#include <cstdio>
#include <map>
#include <numeric>
#include <shared_mutex>

using namespace dtensor::runtime;
using namespace std::chrono_literals;
using Kind = Command::Kind;

/// A command is taken to be stable once it has not changed for this many runs.
static constexpr int64_t quietRuns = 8;
/// Launching a graph takes the host about as long as this many calls.
static constexpr size_t graphCost = 2;
/// A graph cannot start until the host has updated its nodes. So a run's first
/// graph ends after this many updates, and the device works on it while the
/// host updates the next. Each later limit is `updateGrowth` times as high.
static constexpr size_t firstUpdateLimit = 16, updateGrowth = 4;

static std::shared_timed_mutex &getRecordingMutex() {
  // Never destroyed, since a thread may wait for the device during the exit.
  static auto &mutex = *new std::shared_timed_mutex;
  return mutex;
}

void dtensor::runtime::pauseRecording() { getRecordingMutex().lock_shared(); }
void dtensor::runtime::resumeRecording() {
  getRecordingMutex().unlock_shared();
}

//===----------------------------------------------------------------------===//
// Cutting a run into segments
//===----------------------------------------------------------------------===//

/// Returns, for each command, the last command that must be in the same
/// segment. A graph joins both streams at its end, so a segment cannot end
/// between recording an event and waiting for it, nor while a collective is in
/// flight.
static std::vector<size_t> findReaches(const CommandList &commands) {
  std::vector<size_t> reaches(commands.size());
  std::iota(reaches.begin(), reaches.end(), 0);
  std::map<uint64_t, size_t> lastRecords;
  size_t lastForCollectives = 0;
  for (size_t i = 0; i < commands.size(); ++i) {
    const Command &command = commands[i];
    if (command.kind == Kind::EventRecord)
      lastRecords[commands.getWords(i)[0]] = i;
    else if (command.kind == Kind::EventWait)
      reaches[lastRecords[commands.getWords(i)[0]]] = i;
    if (!command.isOnCollectiveStream)
      continue;
    if (command.kind != Kind::EventWait)
      reaches[lastForCollectives] = std::max(reaches[lastForCollectives], i);
    lastForCollectives = i;
  }
  return reaches;
}

/// Cuts a run into graphs and stretches of direct commands.
static std::vector<Segment> cut(const CommandList &commands,
                                const std::vector<Stability> &stability) {
  std::vector<size_t> reaches = findReaches(commands);
  std::vector<Segment> segments;
  size_t updates = 0, updateLimit = firstUpdateLimit;
  // Each [begin, end) is a shortest range that cannot be cut.
  for (size_t begin = 0, end = 0; begin < commands.size(); begin = end) {
    bool isDirect = false;
    for (size_t last = begin; end <= last; ++end) {
      last = std::max(last, reaches[end]);
      isDirect |= stability[end] == Stability::Volatile;
      updates += stability[end] == Stability::Updated ||
                 stability[end] == Stability::Intermittent;
    }
    bool isOverLimit = updates > updateLimit;
    if (isOverLimit)
      updateLimit *= updateGrowth;
    if (segments.empty() || isOverLimit || segments.back().isDirect != isDirect)
      segments.push_back({begin, end, isDirect});
    segments.back().end = end;
  }
  // A graph this short saves nothing, so issue its commands directly. A
  // collective and its events never fit in so few commands, so the ranks still
  // agree on which collectives are direct.
  for (Segment &segment : segments)
    segment.isDirect |= segment.end - segment.begin <= graphCost;
  return segments;
}

static size_t getCost(const std::vector<Segment> &segments) {
  size_t cost = 0;
  for (const Segment &segment : segments)
    cost += segment.isDirect ? segment.end - segment.begin : graphCost;
  return cost;
}

/// Marks a collective as volatile on this rank if it is direct on any rank.
/// Returns true if the ranks already agreed on every collective.
static bool shareDirectCollectives(const CommandList &commands,
                                   std::vector<Stability> &stability,
                                   World &world) {
  std::vector<size_t> collectives;
  std::string ours;
  for (const Segment &segment : cut(commands, stability))
    for (size_t i = segment.begin; i < segment.end; ++i)
      if (commands[i].kind == Kind::Collective) {
        collectives.push_back(i);
        ours += segment.isDirect ? 'd' : 'g';
      }
  bool isAgreed = true;
  for (const std::string &theirs : world.rendezvous(ours)) {
    isAgreed &= theirs == ours;
    for (size_t i = 0; i < ours.size(); ++i)
      if (theirs.size() != ours.size() || theirs[i] == 'd')
        stability[collectives[i]] = Stability::Volatile;
  }
  return isAgreed;
}

//===----------------------------------------------------------------------===//
// Recording
//===----------------------------------------------------------------------===//

/// Records the current series' graphs, on all ranks together. Capturing runs
/// nothing, so if it fails, all ranks can still issue the commands directly.
void ReplayCache::record(World &world, const StreamPair &streams) {
  const CommandList &commands = current->commands;
  current->segments.clear();
  current->recording = 0;
  ++numRecorded;

  std::unique_lock lock(getRecordingMutex(), 2ms);
  if (std::ranges::count(world.gather(char{lock.owns_lock()}), 0) > 0)
    return;
  std::vector<Stability> stability = current->findStability();
  // Making a collective direct can make others in its segment direct, so repeat
  // until the ranks agree.
  for (int round = 0; !shareDirectCollectives(commands, stability, world);)
    if (++round == 4)
      return;
  std::vector<Segment> segments = cut(commands, stability);
  auto captureAll = [&] {
    for (Segment &segment : segments)
      if (!segment.isDirect)
        segment.graph = std::make_unique<CommandGraph>(
            commands, segment.begin, segment.end, stability, streams);
    lock.unlock();
  };
  hasFailed = statusOf([&] { world.together(captureAll); });
  if (hasFailed) {
    std::fprintf(stderr, "dtensor-mlir: a program will not be replayed: %s\n",
                 lastError.c_str());
    return;
  }
  current->segments = std::move(segments);
  current->recording = numRecorded;
}

//===----------------------------------------------------------------------===//
// Deciding
//===----------------------------------------------------------------------===//

bool ReplayCache::Series::admit(const CommandList &run) {
  if (numRuns == 0 || run.size() != commands.size())
    return false;
  static thread_local std::vector<size_t> changes;
  changes.clear();
  for (size_t i = 0; i < run.size(); ++i) {
    if (run.agreesWith(commands, i))
      continue;
    changes.push_back(i);
    Kind kind = run[i].kind;
    if (kind != commands[i].kind || kind > Kind::Collective ||
        2 * changes.size() > run.size())
      return false;
  }
  ++numRuns;
  auto segment = segments.begin();
  for (size_t i : changes) {
    bool isUpdate = run.launchesSameKernel(commands, i);
    changedIn[i].any = numRuns;
    changedIn[i].wasEmpty |= run.isEmptyLaunch(i) || commands.isEmptyLaunch(i);
    if (!isUpdate)
      changedIn[i].structural = numRuns;
    while (recording && segment->end <= i)
      ++segment;
    if (recording && !segment->isDirect &&
        !(isUpdate && segment->graph->markChanged(run, i)))
      recording = 0;
  }
  if (!recording)
    segments.clear();
  return true;
}

std::vector<Stability> ReplayCache::Series::findStability() const {
  bool recordsCollectives = mayMixWithGraphs();
  std::vector<Stability> stability(commands.size(), Stability::Stable);
  for (size_t i = 0; i < commands.size(); ++i) {
    Kind kind = commands[i].kind;
    if (numRuns - changedIn[i].structural < quietRuns ||
        kind == Kind::Handler ||
        (kind == Kind::Collective && !recordsCollectives))
      stability[i] = Stability::Volatile;
    else if (changedIn[i].wasEmpty)
      stability[i] = Stability::Intermittent;
    else if (numRuns - changedIn[i].any < quietRuns)
      stability[i] = Stability::Updated;
  }
  return stability;
}

ReplayCache::Proposal ReplayCache::propose(CommandList &run) {
  if (!current || !current->admit(run)) {
    auto *found = std::ranges::find_if(series, [&](Series &each) {
      return &each != current && each.admit(run);
    });
    if (found == series.end()) {
      found = std::ranges::min_element(series, {}, &Series::lastUse);
      found->changedIn.assign(run.size(), {-quietRuns, -quietRuns});
      found->numRuns = 1;
      found->recording = 0;
      found->segments.clear();
    }
    current = found;
  }
  std::swap(current->commands, run);
  current->lastUse = ++numProposals;

  // The first run of a series is always direct, because libraries load their
  // kernels at the first call.
  Proposal proposal{current->recording, current->recording != 0};
  if (current->numRuns == 1 || hasFailed ||
      (current->recording && current->numRuns % quietRuns != 0))
    return proposal;
  size_t cost = getCost(cut(current->commands, current->findStability()));
  proposal.isWorthRecording = cost < current->commands.size();
  proposal.isOutdated = 2 * cost < getCost(current->segments);
  return proposal;
}

std::vector<std::unique_ptr<CommandGraph>> ReplayCache::takeGraphs() {
  std::vector<std::unique_ptr<CommandGraph>> graphs;
  for (Series &each : series) {
    for (Segment &segment : std::exchange(each.segments, {}))
      graphs.push_back(std::move(segment.graph));
    each.recording = 0;
  }
  return graphs;
}

std::span<const Segment>
ReplayCache::choose(const Proposal &agreed, World &world,
                    const StreamPair &recordingStreams) {
  // Recording costs the host as much as several runs, so it is rationed. An
  // instance starts with credit for 16 recordings, and earns one more for every
  // 16 replays and every 256 runs. Improving a recording that still works may
  // not use the last 4, which are kept for when one stops working.
  int64_t credit =
      2 * std::ssize(series) + numReplays / 16 + ++numRuns / 256 - numRecorded;
  if (agreed.isWorthRecording && !hasFailed &&
      (agreed.recording ? agreed.isOutdated && credit > 4 : credit > 0))
    record(world, recordingStreams);
  else if (!agreed.recording)
    return {};
  numReplays += current->recording != 0;
  return current->segments;
}
