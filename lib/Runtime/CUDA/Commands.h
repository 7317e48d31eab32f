//===- Commands.h - A run's calls into CUDA, as data ------------*- C++ -*-===//
//
// Noting a call costs a small part of making it. Two runs' lists show which
// calls are the same, and can be replayed; see Replay.h.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_RUNTIME_CUDA_COMMANDS_H
#define DTENSOR_LIB_RUNTIME_CUDA_COMMANDS_H

#include <cuda_runtime_api.h>

#include <cstdint>
#include <cstring>
#include <span>
#include <type_traits>
#include <vector>

namespace dtensor::runtime {

/// A command names its stream by role, since recording uses other streams.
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
    /// A kernel or a library call on the compute stream.
    Launch,
    /// A call of the caller's code, which no graph may hold.
    Handler,
    Collective,
    GroupStart,
    GroupEnd,
    /// The first word of these two is their event.
    EventRecord,
    EventWait,
  };

  /// Makes the call, or fails.
  void (*issue)(Words words, cudaStream_t stream);
  Kind kind;
  bool isOnCollectiveStream;
  /// In the manifest's "sites".
  int32_t site;
  /// Its words within the list's.
  size_t begin, size;
};

class CommandList {
public:
  /// Keeps the memory, so that a steady run allocates none.
  void clear() {
    commands.clear();
    words.clear();
  }
  size_t size() const { return commands.size(); }
  const Command &operator[](size_t index) const { return commands[index]; }
  Words getWords(size_t index) const {
    return Words(words).subspan(commands[index].begin, commands[index].size);
  }

  /// A `Call` has a `kind`, and a method `issue(tail, stream)`. It should have
  /// no padding, or equal calls would seem to differ.
  template <typename Call>
  void add(const Call &call, Words tail, bool isOnCollectiveStream,
           int64_t site) {
    auto issue = [](Words all, cudaStream_t stream) {
      Call copy;
      std::memcpy(static_cast<void *>(&copy), all.data(), sizeof(Call));
      copy.issue(all.subspan(sizeof(Call) / sizeof(uint64_t)), stream);
    };
    Words head = asWords(call);
    commands.push_back({issue, Call::kind, isOnCollectiveStream,
                        static_cast<int32_t>(site), words.size(),
                        head.size() + tail.size()});
    words.resize(words.size() + head.size());
    std::memcpy(&words[words.size() - head.size()], &call, sizeof(Call));
    words.insert(words.end(), tail.begin(), tail.end());
  }

  void issue(size_t index, const StreamPair &streams) const {
    const Command &command = commands[index];
    command.issue(getWords(index), command.isOnCollectiveStream
                                       ? streams.collective
                                       : streams.compute);
  }

  /// Whether both lists make the same call at `index`.
  bool agreesWith(const CommandList &other, size_t index) const {
    const Command &ours = commands[index], &theirs = other.commands[index];
    return ours.issue == theirs.issue && ours.size == theirs.size &&
           ours.isOnCollectiveStream == theirs.isOnCollectiveStream &&
           std::memcmp(&words[ours.begin], &other.words[theirs.begin],
                       ours.size * sizeof(uint64_t)) == 0;
  }

private:
  std::vector<Command> commands;
  std::vector<uint64_t> words;
};

} // namespace dtensor::runtime

#endif // DTENSOR_LIB_RUNTIME_CUDA_COMMANDS_H
