//===- Turns.h - Ranks that run in a seeded order ---------------*- C++ -*-===//
//
// Ranks are processes, which the system interleaves as it likes. On request
// they take turns instead: one runs at a time, and a seed decides which and for
// how long. A turn may last until the rank can do no more, so that it gets as
// far ahead as a protocol allows. If no rank can go on, that is a deadlock.
//
// CUDA_DOUBLE_TURNS names a new file in which they meet, and each device is a
// rank. A rank whose host is busy elsewhere loses its turn after a while. So a
// seed repeats its order only while the hosts keep up.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_TEST_CUDADOUBLE_PEERS_TURNS_H
#define DTENSOR_TEST_CUDADOUBLE_PEERS_TURNS_H

#include "Scheduler.h"
#include "Support/Handles.h"

#include <string>

namespace cuda_double {

class Turns {
public:
  bool isActive() const { return board != nullptr; }

  /// Returns whether this rank may take a step. If so, `endStep` must follow.
  /// Refuses once there is a deadlock.
  bool beginStep();
  /// Lets the other ranks go first after this step.
  void giveWay() { givesWay = true; }
  void endStep(Progress progress, bool hasWorkLeft);

private:
  struct Board;

  void join();

  std::string path;
  dtensor::runtime::Descriptor file{-1};
  Board *board = nullptr;
  int rank = 0;
  bool givesWay = false;
};

} // namespace cuda_double

#endif // DTENSOR_TEST_CUDADOUBLE_PEERS_TURNS_H
