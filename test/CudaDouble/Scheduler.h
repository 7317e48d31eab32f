//===- Scheduler.h - Deferred work, in seeded orders ------------*- C++ -*-===//
//
// Nothing runs until the host waits for it, and then in a random order among
// those that streams and events allow. If two launches touch the same memory,
// and one of them writes it, that is a fault unless a stream or an event orders
// them. So a race is reported whichever order happens to be drawn.
//
// A kernel that starts early, by programmatic dependent launch, also runs after
// all earlier work. But what it touches before its wait is checked against all
// the kernels that could still have been running.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_TEST_CUDADOUBLE_SCHEDULER_H
#define DTENSOR_TEST_CUDADOUBLE_SCHEDULER_H

#include "Memory.h"
#include "llvm/ADT/BitVector.h"

#include <condition_variable>
#include <deque>
#include <optional>

namespace cuda_double {

/// A point in time, as the set of all the work that comes before it.
struct Past {
  /// The bits of `work` index the tasks of this era. A new era begins, with no
  /// tasks, whenever the host has waited for everything.
  int64_t era = 0;
  llvm::BitVector work;
  /// The part of `work` that has ended even for a kernel that starts early.
  llvm::BitVector ended = {};
};

/// What came of trying to go on with unfinished work.
enum class Progress {
  /// A kernel waits for memory to change.
  Polls,
  /// The work waits for a thread of the host.
  Waits,
  Advances,
  Ends,
};

struct Work {
  /// Goes on with work that could not finish at once.
  using Poll = std::function<Progress()>;

  std::string name;
  /// Starts the work, and returns null if that has finished it. A graph calls
  /// this once in each launch.
  std::function<Poll(Footprint &)> start;
  /// Called when a graph that holds this work is launched, with the point in
  /// time at which the work ends.
  std::function<void(const Past &)> onGraphLaunch = nullptr;
  /// Whether it comes from cudaLaunchKernel, so that a graph may update it.
  bool isKernel = false;
  /// How the work may overlap with its neighbours on a stream. Any kernel is
  /// taken to let the next one start at once. One that starts early does so
  /// too, so a chain of them may all run together.
  enum class Overlap { None, LetsNextStart, StartsEarly };
  Overlap overlap = Overlap::None;
  /// Gives what else the work waits for, when a graph that holds it is
  /// launched.
  std::function<Past()> getExternalPast = nullptr;
};

/// Refers to one enqueued Work. A ticket of an earlier era refers to finished
/// work.
struct Ticket {
  int64_t era;
  size_t index;
};

class Scheduler {
public:
  /// Adds `work` after `past`, which then includes it.
  Ticket enqueue(const Work &work, Past &past);
  void join(Past &past, const Past &other) const;
  Past getEverything() const;

  /// Runs work until `past` is done, giving up the lock while it cannot.
  void await(Past past);
  /// Like `await`, but returns false where that would block.
  bool query(const Past &past);
  /// Runs work until `oldest` is done, to make room in a full stream. Unlike
  /// after `await`, later work does not count as ordered after it.
  void makeRoom(Ticket oldest);
  bool isDone(const Past &past) const;
  /// Any thread may call this when a poll may have turned true.
  void wake() { progress.notify_all(); }

  /// As on a GPU, a fault fails every later call.
  void checkNoFault() const;

private:
  struct Task {
    Work work;
    llvm::BitVector before, endedAtStart;
    Footprint footprint;
    Work::Poll poll;
    /// A task in `before` that was not done at the last check, or -1.
    int blocker;
  };

  void sleep();
  bool isReady(Task &task) const;
  bool step();
  Progress advance(unsigned index);
  /// Refuses if `footprint`, of `task`, conflicts with another task that has
  /// started and is not in `ordered`.
  void checkRaces(const Task &task, const Footprint &footprint,
                  const llvm::BitVector &ordered, const char *reason) const;
  void learn(const Past &past);

  int64_t era = 0;
  /// A running kernel refers to its footprint, so tasks must not move.
  std::deque<Task> tasks;
  llvm::BitVector started, done;
  /// What the host has waited for, which comes before all that it enqueues.
  llvm::BitVector awaited;
  /// How often the host has slept since any work advanced.
  int numVainSleeps = 0;
  std::optional<Refusal> fault;
  std::condition_variable_any progress;
};

} // namespace cuda_double

#endif // DTENSOR_TEST_CUDADOUBLE_SCHEDULER_H
