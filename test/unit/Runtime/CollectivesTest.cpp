//===- CollectivesTest.cpp - NCCL's calls on the host transport -----------===//

#include "Error.h"
#include "HostNccl.h"
#include "Ranks.h"
#include "World.h"

#include <numeric>

using namespace dtensor::runtime;
using testing::HasSubstr;

namespace {

constexpr Seconds patience(60);
/// Empty, fewer than the ranks, one round, and many rounds with a ragged end.
constexpr size_t counts[] = {0, 1, 1000, Communicator::slotBytes + 7};

ncclComm_t handleOf(Communicator &ranks) {
  return reinterpret_cast<ncclComm_t>(&ranks);
}

/// Elements [begin, begin + count) of what `rank` contributes.
std::vector<int> dataOf(int rank, size_t begin, size_t count) {
  std::vector<int> data(count);
  std::iota(data.begin(), data.end(), rank * 10'000'000 + begin);
  return data;
}

std::vector<int> sumOver(int size, size_t begin, size_t count) {
  std::vector<int> sum(count);
  for (int rank = 0; rank < size; ++rank)
    std::ranges::transform(sum, dataOf(rank, begin, count), sum.begin(),
                           std::plus());
  return sum;
}

std::vector<int> joinOver(int size, size_t begin, size_t count) {
  std::vector<int> joined;
  for (int rank = 0; rank < size; ++rank)
    std::ranges::copy(dataOf(rank, begin, count), std::back_inserter(joined));
  return joined;
}

struct Collectives : testing::TestWithParam<int> {
  /// Runs `body(comm, size, rank, count)` on each rank, for each count.
  template <typename Body>
  static void forEachCount(Body body) {
    onRanks(GetParam(), [&](const char *id, int rank) {
      World world(id, GetParam(), rank, patience);
      for (size_t count : counts)
        body(handleOf(world.getEveryone()), GetParam(), rank, count);
    });
  }
};
INSTANTIATE_TEST_SUITE_P(Ranks, Collectives, testing::Values(1, 2, 3, 8));

TEST_P(Collectives, AllReduce) {
  forEachCount([](ncclComm_t comm, int size, int rank, size_t count) {
    std::vector<int> data = dataOf(rank, 0, count), result(count);
    for (std::vector<int> *into : {&result, &data}) {
      ASSERT_EQ(host::allReduce(data.data(), into->data(), count, ncclInt32,
                                ncclSum, comm, nullptr),
                ncclSuccess);
      EXPECT_EQ(*into, sumOver(size, 0, count));
    }
  });
}

TEST_P(Collectives, ReduceScatter) {
  forEachCount([](ncclComm_t comm, int size, int rank, size_t count) {
    std::vector<int> data = dataOf(rank, 0, size * count), result(count);
    for (int *into : {result.data(), data.data() + rank * count}) {
      ASSERT_EQ(host::reduceScatter(data.data(), into, count, ncclInt32,
                                    ncclSum, comm, nullptr),
                ncclSuccess);
      EXPECT_EQ(std::vector(into, into + count),
                sumOver(size, rank * count, count));
    }
  });
}

TEST_P(Collectives, AllGather) {
  forEachCount([](ncclComm_t comm, int size, int rank, size_t count) {
    std::vector<int> data = dataOf(rank, 0, count), result(size * count);
    for (int *from : {data.data(), result.data() + rank * count}) {
      std::ranges::fill(result, -1);
      std::ranges::copy(dataOf(rank, 0, count), from);
      ASSERT_EQ(
          host::allGather(from, result.data(), count, ncclInt32, comm, nullptr),
          ncclSuccess);
      EXPECT_EQ(result, joinOver(size, 0, count));
    }
  });
}

TEST_P(Collectives, AllToAll) {
  forEachCount([](ncclComm_t comm, int size, int rank, size_t count) {
    std::vector<int> data = dataOf(rank, 0, size * count), result(data.size());
    for (std::vector<int> *into : {&result, &data}) {
      ASSERT_EQ(host::allToAll(data.data(), into->data(), count, ncclInt32,
                               comm, nullptr),
                ncclSuccess);
      EXPECT_EQ(*into, joinOver(size, rank * count, count));
    }
  });
}

TEST_P(Collectives, GroupedSendsAroundARingKeepTheirOrder) {
  forEachCount([](ncclComm_t comm, int size, int rank, size_t count) {
    int next = (rank + 1) % size, previous = (rank + size - 1) % size;
    std::vector<int> data = dataOf(rank, 0, count + 3), result(data.size());
    host::groupStart();
    host::groupStart();
    host::send(data.data(), count, ncclInt32, next, comm, nullptr);
    host::send(&data[count], 3, ncclInt32, next, comm, nullptr);
    ASSERT_EQ(host::groupEnd(), ncclSuccess);
    host::receive(result.data(), count, ncclInt32, previous, comm, nullptr);
    host::receive(&result[count], 3, ncclInt32, previous, comm, nullptr);
    ASSERT_EQ(host::groupEnd(), ncclSuccess);
    EXPECT_EQ(result, dataOf(previous, 0, count + 3));
  });
}

TEST_P(Collectives, EveryRankGetsTheSameBits) {
  forEachCount([](ncclComm_t comm, int size, int rank, size_t count) {
    auto termOf = [](int rank, size_t i) {
      return std::sin(static_cast<float>(i)) * std::pow(-37.F, rank % 3);
    };
    std::vector<float> data(count), expected(count);
    for (size_t i = 0; i < count; ++i) {
      data[i] = static_cast<float>(termOf(rank, i));
      for (int other = 0; other < size; ++other)
        expected[i] += static_cast<float>(termOf(other, i));
    }
    host::allReduce(data.data(), data.data(), count, ncclFloat32, ncclSum, comm,
                    nullptr);
    EXPECT_EQ(data, expected);
  });
}

TEST_P(Collectives, MeetingsTakeMessagesOfAnyLengths) {
  onRanks(GetParam(), [&](const char *id, int rank) {
    World world(id, GetParam(), rank, patience);
    for (size_t shift = 0; shift < std::size(counts); ++shift) {
      std::vector<std::string> all(GetParam());
      for (size_t i = 0; i < all.size(); ++i)
        while (all[i].size() < 3 * counts[(i + shift) % std::size(counts)])
          all[i] += std::to_string(i + all[i].size());
      EXPECT_TRUE(std::ranges::equal(world.meet(all[rank]), all));
    }
  });
}

TEST(MeshGroups, AreRowMajorAndIndependent) {
  onRanks(8, [](const char *id, int rank) {
    World world(id, 8, rank, patience);
    auto membersAlong = [&](const std::vector<size_t> &axes) {
      std::vector<int> members(1 << axes.size());
      host::allGather(&rank, members.data(), 1, ncclInt32,
                      handleOf(world.getCommunicator({{2, 2, 2}}, axes)),
                      nullptr);
      return members;
    };
    for (int repeat = 0; repeat < 200; ++repeat) {
      ASSERT_EQ(membersAlong({0}), std::vector({rank & 3, rank | 4}));
      ASSERT_EQ(membersAlong({2}), std::vector({rank & 6, rank | 1}));
      int y = rank & 2;
      ASSERT_EQ(membersAlong({0, 2}), std::vector({y, y + 1, y + 4, y + 5}));
    }
    EXPECT_EQ(&world.getCommunicator({{2, 4}}, {{0, 1}}), &world.getEveryone());
  });
}

TEST(Mismatch, OfCountsFailsOnEveryRankAndForGood) {
  onRanks(2, [](const char *id, int rank) {
    World world(id, 2, rank, patience);
    float data[4] = {};
    auto allReduce = [&](int count) {
      return host::allReduce(data, data, count, ncclFloat32, ncclSum,
                             handleOf(world.getEveryone()), nullptr);
    };
    EXPECT_NE(allReduce(4 * rank), ncclSuccess);
    EXPECT_THAT(lastError, HasSubstr("rank 0 calls all_reduce(0 x f32, sum)"));
    EXPECT_THAT(lastError, HasSubstr("rank 1 calls all_reduce(4 x f32, sum)"));
    EXPECT_NE(allReduce(4), ncclSuccess);
    EXPECT_THAT(lastError, HasSubstr("after an earlier failure"));
  });
}

TEST(Mismatch, OfASendAndItsReceiveFails) {
  onRanks(2, [](const char *id, int rank) {
    World world(id, 2, rank, patience);
    ncclComm_t comm = handleOf(world.getEveryone());
    float data[4] = {};
    if (rank == 0) {
      EXPECT_EQ(host::send(data, 4, ncclFloat32, 1, comm, nullptr),
                ncclSuccess);
      return;
    }
    EXPECT_NE(host::receive(data, 3, ncclFloat32, 0, comm, nullptr),
              ncclSuccess);
    EXPECT_EQ(lastError, "rank 1 receives 3 x f32, but rank 0 sends 4 x f32");
  });
}

TEST(Arguments, AreChecked) {
  World world(newWorldId(), 1, 0, patience);
  ncclComm_t comm = handleOf(world.getEveryone());
  int x = 0;
  EXPECT_EQ(host::allReduce(&x, &x, 1, ncclNumTypes, ncclSum, comm, nullptr),
            ncclInvalidArgument);
  EXPECT_EQ(host::allReduce(&x, &x, 1, ncclInt32, ncclNumOps, comm, nullptr),
            ncclInvalidArgument);
  EXPECT_EQ(host::allGather(&x, &x, 1, ncclInt32, nullptr, nullptr),
            ncclInvalidArgument);
  EXPECT_NE(host::send(&x, 1, ncclInt32, 1, comm, nullptr), ncclSuccess);
  EXPECT_THAT(lastError, HasSubstr("has no rank 1"));
  EXPECT_EQ(host::groupEnd(), ncclInvalidUsage);
}

} // namespace
