//===- ProgramTest.cpp - Loading and running through the C API ------------===//

#include "BlankProgram.h"

#include <nccl.h>

using testing::HasSubstr;

namespace {

/// Calls the fallback if its argument is odd, then sums that over the mesh's
/// second axis. A negative argument fails a check.
int32_t sumOverColumns(DTensorFrame *frame, void *const *imports) {
  auto *fallback = reinterpret_cast<decltype(&dtensorFallback)>(imports[0]);
  auto *allReduce = reinterpret_cast<decltype(&ncclAllReduce)>(imports[1]);
  auto *value = static_cast<int *>(frame->buffers[1]);
  auto failed = [&](int site, int status) {
    if (status != 0)
      frame->failedSite = site;
    return status != 0;
  };
  failed(2, *value < 0);
  return failed(0, *value % 2 ? fallback(frame->runtime, 7, nullptr, 0) : 0) ||
         failed(1, allReduce(value, value, 1, ncclInt32, ncclSum,
                             static_cast<ncclComm_t>(frame->communicators[0]),
                             nullptr));
}

class Programs : public BlankProgram {
protected:
  Programs() {
    manifest = json::parse(R"({
    "format": 1, "target": "cpu", "mesh": [{"size": 1}, {"size": 1}],
    "arguments": [{}], "results": [{}], "groups": [[1]],
    "workspace_bytes": 1000, "constant_bytes": 4,
    "imports": ["dtensorFallback", "ncclAllReduce"],
    "sites": [
      {"what": "dtensorFallback", "module": "gate", "source": "model.py:3:1"},
      {"what": "ncclAllReduce", "module": "", "source": ""},
      {"what": "index out of range", "module": "embed", "source": "model.py:9:5"}
    ]})");
  }

  /// The result, or the error.
  std::string run(int value, Body *body = sumOverColumns) {
    void *buffers[] = {reinterpret_cast<void *>(body), &value};
    return dtensorInstanceRun(instance, buffers, 2) ? dtensorLastError()
                                                    : std::to_string(value);
  }
};

TEST_F(Programs, GetTheirFrame) {
  onMesh(2, 3, [&](int rank) {
    EXPECT_EQ(run(2 * rank), rank < 3 ? "6" : "24");
    Body *readFrame = [](DTensorFrame *frame, void *const *) {
      EXPECT_STREQ(static_cast<const char *>(frame->constants), "abc");
      EXPECT_EQ(reinterpret_cast<uintptr_t>(frame->workspace) %
                    DTENSOR_WORKSPACE_ALIGNMENT,
                0U);
      std::fill_n(static_cast<char *>(frame->workspace), 1000, 1);
      *static_cast<int *>(frame->buffers[1]) =
          static_cast<int>(frame->coordinates[0] * 3 + frame->coordinates[1]);
      return 0;
    };
    EXPECT_EQ(run(-1, readFrame), std::to_string(rank));
  });
}

TEST_F(Programs, CallTheFallbackHandler) {
  onMesh(1, 1, [&](int) {
    int64_t seen = 0;
    dtensorInstanceSetFallbackHandler(
        instance,
        [](void *data, int64_t id, const DTensorBuffer *, int64_t) {
          *static_cast<int64_t *>(data) = id;
          return 0;
        },
        &seen);
    EXPECT_EQ(run(3), "3");
    EXPECT_EQ(seen, 7);
  });
}

TEST_F(Programs, ReportAFailedCheckOnEveryRankAndCarryOn) {
  onMesh(1, 2, [&](int rank) {
    EXPECT_EQ(run(-2 * rank),
              std::string("model.py:9:5: index out of range (in 'embed')") +
                  (rank ? "" : ", on rank 1"));
    EXPECT_EQ(run(2), "4");
  });
}

TEST_F(Programs, CarryOnAfterAllRanksFailAlike) {
  onMesh(1, 2, [&](int) {
    EXPECT_THAT(run(1), testing::MatchesRegex(
                            "model.py:3:1: dtensorFallback failed: .*no "
                            "fallback handler is set .in 'gate'."));
    EXPECT_EQ(run(2), "4");
  });
}

TEST_F(Programs, StopEveryRankWhenOneFails) {
  onMesh(1, 2, [&](int rank) {
    EXPECT_THAT(run(rank), HasSubstr(rank ? "dtensorFallback failed"
                                          : "but rank 1 has failed"));
    EXPECT_THAT(run(2), HasSubstr("after an earlier failure"));
  });
}

TEST_F(Programs, RefuseWrongBuffersAndWorlds) {
  onMesh(1, 2, [&](int) {
    EXPECT_NE(dtensorInstanceRun(instance, nullptr, 0), 0);
    EXPECT_THAT(dtensorLastError(), HasSubstr("but got 0 buffers"));
    DTensorInstance *alone = nullptr;
    EXPECT_NE(dtensorInstanceCreate(program, nullptr, &alone), 0);
    EXPECT_THAT(dtensorLastError(),
                HasSubstr("for 2 ranks, but the world has 1"));
  });
}

TEST_F(Programs, AreReadAnewFromAReusedPath) {
  ASSERT_EQ(loadWith({{"chip", "first"}}), "");
  DTensorProgram *first = std::exchange(program, nullptr);
  for (const char *chip : {"second", "third"}) {
    ASSERT_EQ(loadWith({{"chip", chip}}), "");
    EXPECT_THAT(dtensorProgramManifest(program), HasSubstr(chip));
  }
  EXPECT_THAT(dtensorProgramManifest(first), HasSubstr("first"));
  dtensorProgramDestroy(first);
}

TEST_F(Programs, WithBadManifestsAreRefused) {
  EXPECT_THAT(loadWith({{"format", 99}}), HasSubstr("it has format 99"));
  EXPECT_THAT(loadWith({{"target", "tpu"}}), HasSubstr("unknown target"));
  EXPECT_THAT(loadWith({{"sites", nullptr}}), HasSubstr("'sites' not found"));
  EXPECT_THAT(loadWith({{"workspace_bytes", -1}}), HasSubstr("has -1"));
  EXPECT_THAT(loadWith({{"groups", {{2}}}}), HasSubstr("along axis 2"));
  EXPECT_THAT(loadWith({{"imports", {"ncclSend", "ncclFoo", "cudaFree"}}}),
              HasSubstr("not in the runtime: ncclFoo, cudaFree"));
  write("{");
  EXPECT_THAT(load(), HasSubstr("manifest is malformed"));
}

TEST_F(Programs, InBadFilesAreRefused) {
  EXPECT_THAT(load(), HasSubstr("No such file"));
  write(manifest.dump());
  std::filesystem::resize_file(path, std::filesystem::file_size(path) / 2);
  EXPECT_THAT(load(), HasSubstr("it is truncated"));
  std::ofstream(path) << std::string(100, 'x');
  EXPECT_THAT(load(), HasSubstr("it is not a compiled program"));
}

TEST_F(Programs, ForTheGpuResolveInTheRealLibraries) {
  manifest.update({{"target", "gpu"},
                   {"chip", "sm_90"},
                   {"events", 0},
                   {"kernels", json::array()}});
  EXPECT_THAT(loadWith({{"imports", {"cudaFoo", "dtensorGemm"}}}),
              HasSubstr("not in the CUDA libraries: cudaFoo, dtensorGemm"));
  ASSERT_EQ(
      loadWith({{"imports",
                 {"cudaLaunchKernel", "cublasLtMatmul", "ncclAlltoAll"}}}),
      "");
  EXPECT_THAT(dtensorProgramImportLibrary(program, 0), HasSubstr("libcudart"));
  EXPECT_THAT(dtensorProgramImportLibrary(program, 1),
              HasSubstr("libcublasLt"));
  EXPECT_THAT(dtensorProgramImportLibrary(program, 2), HasSubstr("libnccl"));
  EXPECT_EQ(dtensorProgramImportLibrary(program, 3), nullptr);
}

} // namespace
