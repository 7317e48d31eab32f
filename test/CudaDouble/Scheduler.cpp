//===- Scheduler.cpp - Deferred work, in seeded orders --------------------===//

#include "Scheduler.h"

#include "Peers/Turns.h"
#include "llvm/ADT/ScopeExit.h"

#include <algorithm>

using namespace cuda_double;

/// What a thread has waited for is ordered before later work only if that
/// thread enqueues work itself. Otherwise a watchdog's polls would hide races.
static thread_local bool hasEnqueued = false;

void Scheduler::checkNoFault() const {
  if (fault)
    throw Refusal(*fault);
}

void Scheduler::join(Past &past, const Past &other) const {
  if (past.era != era)
    past = {era, {}};
  if (other.era != era)
    return;
  past.work |= other.work;
  past.ended |= other.ended;
}

Past Scheduler::getEverything() const {
  return {era, llvm::BitVector(tasks.size(), true)};
}

Ticket Scheduler::enqueue(const Work &work, Past &past) {
  hasEnqueued = true;
  join(past, {era, awaited, awaited});
  if (work.overlap != Work::Overlap::StartsEarly)
    past.ended = past.work;
  tasks.push_back({work, past.work, past.ended, {}, {}, past.work.find_last()});
  started.push_back(false);
  done.push_back(false);
  past.work.resize(tasks.size());
  past.work.set(tasks.size() - 1);
  if (work.overlap == Work::Overlap::None)
    past.ended = past.work;
  return {era, tasks.size() - 1};
}

bool Scheduler::isDone(const Past &past) const {
  return past.era != era || past.work.subsetOf(done);
}

bool Scheduler::isReady(Task &task) const {
  if (task.blocker >= 0 && done[task.blocker]) {
    llvm::BitVector missing = task.before;
    task.blocker = missing.reset(done).find_last();
  }
  return task.blocker < 0;
}

void Scheduler::checkRaces(const Task &task, const Footprint &footprint,
                           const llvm::BitVector &ordered,
                           const char *reason) const {
  llvm::BitVector unordered = started;
  for (unsigned other : unordered.reset(ordered).set_bits()) {
    if (&tasks[other] == &task)
      continue;
    Range shared = footprint.findConflict(tasks[other].footprint);
    require(shared.begin == shared.end, cudaErrorLaunchFailure, task.work.name,
            " races with ", tasks[other].work.name, ": ", reason,
            ", and both use some of the ", shared);
  }
}

Progress Scheduler::advance(unsigned index) {
  Task &task = tasks[index];
  bool starts = !started[index];
  if (starts)
    task.poll = std::exchange(task.work.start, {})(task.footprint);
  started[index] = true;
  Progress made = task.poll ? task.poll() : Progress::Ends;
  // A kernel's footprint is known only once it ends.
  if (task.work.isKernel ? made == Progress::Ends : starts) {
    checkRaces(task, task.footprint, task.before, "no event orders them");
    if (const std::unique_ptr<Footprint> &early = task.footprint.beforeWait)
      checkRaces(task, *early, task.endedAtStart,
                 "it has not yet waited for its inputs");
  }
  if (made == Progress::Ends) {
    done[index] = true;
    task.poll = nullptr;
  }
  return made;
}

bool Scheduler::step() {
  std::vector<unsigned> ready;
  for (int i = done.find_first_unset(); i >= 0; i = done.find_next_unset(i))
    if (isReady(tasks[i]))
      ready.push_back(i);
  Turns &turns = getGlobal<Turns>();
  Progress most = Progress::Polls;
  try {
    if (!turns.beginStep())
      return false;
    llvm::scope_exit endStep([&] { turns.endStep(most, !done.all()); });
    std::ranges::shuffle(ready, getRandom());
    for (unsigned index : ready) {
      most = std::max(most, advance(index));
      if (most >= Progress::Advances)
        break;
    }
  } catch (const Refusal &refusal) {
    fault = refusal;
    throw;
  }
  if (most < Progress::Advances)
    return false;
  numVainSleeps = 0;
  return true;
}

void Scheduler::learn(const Past &past) {
  if (past.era != era || !hasEnqueued)
    return;
  awaited |= past.work;
  if (awaited.count() < tasks.size())
    return;
  ++era;
  tasks.clear();
  started = done = awaited = {};
}

bool Scheduler::query(const Past &past) {
  checkNoFault();
  while (!isDone(past))
    if (!step())
      return false;
  learn(past);
  return true;
}

// A copy, since another thread may change the original while this one waits.
// NOLINTNEXTLINE(performance-unnecessary-value-param)
void Scheduler::await(Past past) {
  while (!query(past))
    sleep();
}

void Scheduler::makeRoom(Ticket oldest) {
  while (oldest.era == era && !done[oldest.index]) {
    checkNoFault();
    if (!step())
      sleep();
  }
}

void Scheduler::sleep() {
  // Nothing wakes this thread when another process stores what a kernel polls.
  numVainSleeps = std::min(numVainSleeps + 1, 20);
  progress.wait_for(getGlobal<std::mutex>(),
                    std::chrono::microseconds(50 * numVainSleeps));
}
