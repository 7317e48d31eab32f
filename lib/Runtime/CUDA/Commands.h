//===- Commands.h - A run's calls into CUDA, as data ------------*- C++ -*-===//
//
// A command is one call into CUDA or its libraries, stored with its arguments
// so that it can be made later. Storing a call costs far less than making it.
// Comparing the commands of two runs shows which calls repeat, and can be
// replayed from a CUDA graph; see Replay.h.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_RUNTIME_CUDA_COMMANDS_H
#define DTENSOR_LIB_RUNTIME_CUDA_COMMANDS_H

#include <cuda_runtime_api.h>

#include <cstdint>
#include <cstring>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

namespace dtensor::runtime {

/// The two streams of a run. A command stores only which of them it is on, so
/// that it can be captured on other streams than the ones it runs on.
struct StreamPair {
  cudaStream_t compute, collective;
};

using Words = std::span<const uint64_t>;

template <typename T>
Words asWords(const T &value) {
  static_assert(std::is_trivially_copyable_v<T> &&
                sizeof(T) % sizeof(uint64_t) == 0);
  return {reinterpret_cast<const uint64_t *>(&value),
          sizeof(T) / sizeof(uint64_t)};
}

struct Command {
  enum class Kind : uint8_t {
    /// A KernelLaunch, on the compute stream.
    Kernel,
    /// A call of cuBLASLt, cuDNN or CUTLASS, on the compute stream.
    Library,
    /// A call of the fallback handler. It runs the caller's code on the host,
    /// so no graph can hold it.
    Handler,
    Collective,
    GroupStart,
    GroupEnd,
    /// For these two kinds, the command's first word is the event.
    EventRecord,
    EventWait,
  };

  /// Makes the call, or fails.
  void (*issue)(Words words, cudaStream_t stream);
  Kind kind;
  bool isOnCollectiveStream;
  /// The call's index in the manifest's "sites".
  int32_t site;
  /// Where its arguments are among the words of the CommandList.
  size_t begin, size;
};

/// A launch of one kernel. The kernel has a parameter for each word of
/// `arguments`, or one struct for them all.
struct KernelLaunch {
  static constexpr auto kind = Command::Kind::Kernel;

  /// Launches the kernel, unless it has no blocks. If it `waits`, then
  /// `mayOverlap` lets it start before the stream's last kernel has ended.
  void issue(Words arguments, cudaStream_t stream,
             bool mayOverlap = false) const;
  /// Describes the launch to CUDA. The result points into `arguments`, and is
  /// valid until this thread describes or issues another launch.
  cudaKernelNodeParams describe(Words arguments) const;

  void *kernel;
  int64_t blocks, threads;
  /// Whether the kernel waits for its inputs itself; see CommandIssuer.h.
  int64_t waits = false;
};

class CommandList {
public:
  /// Keeps the capacity, so that a repeated run allocates nothing.
  void clear() {
    commands.clear();
    words.clear();
  }
  size_t size() const { return commands.size(); }
  const Command &operator[](size_t index) const { return commands[index]; }
  Words getWords(size_t index) const {
    return Words(words).subspan(commands[index].begin, commands[index].size);
  }

  /// Returns the launch at `index`, whose kind is Kernel, and its arguments.
  std::pair<KernelLaunch, Words> getKernelLaunch(size_t index) const {
    return unpack<KernelLaunch>(getWords(index));
  }

  /// Appends `call`, followed by the words of `tail`. The type `Call` has a
  /// static `kind` and a method `issue(tail, stream)`. It should have no
  /// padding, or equal calls would compare as different.
  template <typename Call>
  void add(const Call &call, Words tail, bool isOnCollectiveStream,
           int64_t site) {
    auto issue = [](Words all, cudaStream_t stream) {
      auto [copy, rest] = unpack<Call>(all);
      copy.issue(rest, stream);
    };
    Words head = asWords(call);
    commands.push_back({issue, Call::kind, isOnCollectiveStream,
                        static_cast<int32_t>(site), words.size(),
                        head.size() + tail.size()});
    words.resize(words.size() + head.size());
    std::memcpy(&words[words.size() - head.size()], &call, sizeof(Call));
    words.insert(words.end(), tail.begin(), tail.end());
  }

  /// Whether both lists make the same call at `index`.
  bool agreesWith(const CommandList &other, size_t index) const {
    const Command &ours = commands[index], &theirs = other.commands[index];
    return ours.issue == theirs.issue && ours.size == theirs.size &&
           ours.isOnCollectiveStream == theirs.isOnCollectiveStream &&
           std::memcmp(&words[ours.begin], &other.words[theirs.begin],
                       ours.size * sizeof(uint64_t)) == 0;
  }

  /// Whether both lists launch the same kernel at `index`, though perhaps with
  /// other arguments or on another grid.
  bool launchesSameKernel(const CommandList &other, size_t index) const {
    return commands[index].kind == Command::Kind::Kernel &&
           other.commands[index].kind == Command::Kind::Kernel &&
           getKernelLaunch(index).first.kernel ==
               other.getKernelLaunch(index).first.kernel;
  }

  bool isEmptyLaunch(size_t index) const {
    return commands[index].kind == Command::Kind::Kernel &&
           getKernelLaunch(index).first.blocks <= 0;
  }

private:
  /// Splits a command's words into the call and the tail that `add` was given.
  template <typename Call>
  static std::pair<Call, Words> unpack(Words all) {
    Call call;
    std::memcpy(static_cast<void *>(&call), all.data(), sizeof(Call));
    return {call, all.subspan(sizeof(Call) / sizeof(uint64_t))};
  }

  std::vector<Command> commands;
  std::vector<uint64_t> words;
};

} // namespace dtensor::runtime

#endif // DTENSOR_LIB_RUNTIME_CUDA_COMMANDS_H
