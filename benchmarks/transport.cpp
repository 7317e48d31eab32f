//===- transport.cpp - The time of an all-reduce on two ranks -------------===//

#include "World.h"

#include <sys/wait.h>

#include <algorithm>
#include <cstdio>

using namespace dtensor::runtime;

/// The median, over 15 batches, of the seconds that one call takes.
static double measure(Communicator &ranks, size_t bytes) {
  std::vector<std::byte> send(bytes), receive(bytes);
  size_t calls = std::clamp<size_t>((16 << 20) / bytes, 1, 1000);
  std::vector<double> seconds(15);
  for (double &time : seconds) {
    auto start = std::chrono::steady_clock::now();
    for (size_t i = 0; i < calls; ++i)
      ranks.allReduce(send.data(), receive.data(), bytes / sizeof(float),
                      ncclFloat32, ncclSum);
    time = Seconds(std::chrono::steady_clock::now() - start).count() / calls;
  }
  std::ranges::sort(seconds);
  return seconds[seconds.size() / 2];
}

int main() {
  std::string id = "benchmark-" + std::to_string(getpid());
  pid_t child = fork();
  World world(id, 2, child == 0 ? 1 : 0, Seconds(60));
  for (size_t bytes : {8, 2 << 10, 32 << 10, 512 << 10, 64 << 20}) {
    double seconds = measure(world.getEveryone(), bytes);
    if (child != 0)
      std::printf("%9zu bytes %10.1f us %6.1f GB/s\n", bytes, seconds * 1e6,
                  bytes / seconds * 1e-9);
  }
  wait(nullptr);
}
