//===- Queue.cpp - Where a running GPU program's calls go -----------------===//

#include "CUDA/Queue.h"

#include <utility>

using namespace dtensor::runtime;

static thread_local Queue *current = nullptr;

Queue::Queue(Mode mode, const DTensorFrame &frame, size_t scratchBytes,
             Libraries &libraries, CommandList &list, bool programWaits)
    : mode(mode), programWaits(programWaits), frame(frame),
      scratchBytes(scratchBytes), libraries(libraries), list(list),
      outer(std::exchange(current, this)) {
  list.clear();
}

Queue::~Queue() { current = outer; }

Queue &Queue::getCurrent() {
  if (!current)
    fail("no GPU program is running on this thread");
  return *current;
}

void Queue::issueLast() {
  list.issue(list.size() - 1,
             {static_cast<cudaStream_t>(frame.computeStream),
              static_cast<cudaStream_t>(frame.collectiveStream)});
}

// An empty launch becomes a command too, so that runs of different sizes have
// the same commands at the same indices.
void Queue::launch(KernelLaunch call, bool waits, Words arguments) {
  call.overlaps = waits && mayOverlap;
  mayOverlap |= call.blocks > 0;
  push(call, arguments);
}
