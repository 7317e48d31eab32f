//===- WorldTest.cpp - Ranks that join, die, stall and leave --------------===//

#include "World.h"
#include "Ranks.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <thread>

using namespace dtensor::runtime;
using namespace std::chrono_literals;

namespace {

void barrier(World &world) {
  world.getEveryone().allGather(nullptr, nullptr, 0, ncclUint8);
}

TEST(World, HasNoNameOnceJoined) {
  onRanks(3, [](const char *id, int rank) {
    World world(id, 3, rank, 60s);
    EXPECT_FALSE(hasSharedMemory(id));
  });
}

TEST(World, NamesARankThatNeverJoins) {
  onRanks(1, [](const char *id, int rank) {
    EXPECT_THAT([&] { World(id, 2, rank, 50ms); },
                failsWith("rank 0 timed out after 0.05 s waiting for rank 1"));
  });
}

TEST(World, NamesARankThatWasKilled) {
  onRanks(
      3,
      [](const char *id, int rank) {
        World world(id, 3, rank, 1h);
        if (rank == 1)
          raise(SIGKILL);
        EXPECT_THAT([&] { barrier(world); }, failsWith("rank 1 (process "));
      },
      /*killed=*/1);
}

TEST(World, NamesARankThatLeft) {
  onRanks(2, [](const char *id, int rank) {
    World world(id, 2, rank, 1h);
    if (rank == 0)
      EXPECT_THAT([&] { barrier(world); },
                  failsWith("rank 1 has already left"));
  });
}

TEST(World, TimesOutOnARankThatStalls) {
  std::string id = newWorldId();
  std::unique_ptr<World> stalled;
  std::thread other([&] { stalled = std::make_unique<World>(id, 2, 1, 1h); });
  World world(id, 2, 0, 1s);
  other.join();
  EXPECT_THAT([&] { barrier(world); }, failsWith("waiting for rank 1"));
  // The late rank finds that round's data, and then the failure.
  barrier(*stalled);
  EXPECT_THAT([&] { barrier(*stalled); },
              failsWith("rank 0 failed: rank 0 timed out"));
}

TEST(World, OutlivesAForkedChildOfARank) {
  onRanks(2, [](const char *id, int rank) {
    auto world = std::make_unique<World>(id, 2, rank, 60s);
    if (rank == 1) {
      onRanks(1, [&](const char *, int) { world.reset(); });
      // Long enough for the other rank to fall asleep and check on this one.
      std::this_thread::sleep_for(250ms);
    }
    barrier(*world);
  });
}

TEST(World, RefusesMemoryThatOthersCanOpen) {
  std::string id = newWorldId(), name = "/dtensor-" + id;
  Descriptor file(shm_open(name.c_str(), O_RDWR | O_CREAT | O_EXCL, 0600));
  fchmod(file.get(), 0644);
  EXPECT_THAT([&] { World(id, 1, 0, 1s); }, failsWith("not private"));
  shm_unlink(name.c_str());
}

TEST(World, RefusesBadArguments) {
  EXPECT_THAT([] { World("a/b", 1, 0, 1s); }, failsWith("not 'a/b'"));
  EXPECT_THAT([] { World("a", 0, 0, 1s); }, failsWith("ranks, not 0"));
  EXPECT_THAT([] { World("a", 2, 2, 1s); }, failsWith("has no rank 2"));
  EXPECT_THAT([] { World("a", 1, 0, 0s); }, failsWith("must be positive"));
}

} // namespace
