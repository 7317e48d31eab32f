//===- Queue.cpp - Where a running GPU program's calls go -----------------===//

#include "CUDA/Queue.h"

#include <utility>

using namespace dtensor::runtime;

static thread_local Queue *current = nullptr;

Queue::Queue(Mode mode, const DTensorFrame &frame, size_t scratchBytes,
             Libraries &libraries, CommandList &list, bool programWaits)
    : mode(mode), programWaits(programWaits), frame(frame),
      scratchBytes(scratchBytes), libraries(libraries), list(list),
      issuer({static_cast<cudaStream_t>(frame.computeStream),
              static_cast<cudaStream_t>(frame.collectiveStream)}),
      outer(std::exchange(current, this)) {
  list.clear();
}

Queue::~Queue() { current = outer; }

Queue &Queue::getCurrent() {
  if (!current)
    fail("no GPU program is running on this thread");
  return *current;
}

// The counters are in the run's workspace, and are cleared in every run. Memory
// that lasts longer would be shared by runs on different streams.
uint32_t *Queue::getArrivals() {
  auto *counters = reinterpret_cast<uint32_t *>(
      static_cast<std::byte *>(frame.blasWorkspace) + scratchBytes);
  if (!std::exchange(hasClearedArrivals, true))
    launch(Kernel::ClearArrivals, countBlocks(DTENSOR_ARRIVALS),
           kernels::Arrivals{counters});
  return counters;
}
