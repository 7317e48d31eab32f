//===- Campaign.h - Running cases that may crash ----------------*- C++ -*-===//
//
// A forked child runs many cases. When it dies, the parent saves the case and
// forks another child for the rest. A case is a function of the corpus, the
// seed and its own number, so `--first=N --cases=1` runs it again.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_TEST_FUZZ_CAMPAIGN_H
#define DTENSOR_TEST_FUZZ_CAMPAIGN_H

#include "Random.h"
#include "llvm/ADT/Twine.h"
#include "llvm/Support/CommandLine.h"

namespace fuzz {

enum class Outcome : uint8_t { Invalid, Refused, Accepted };

struct CorpusFile {
  std::string path, bytes;
};

llvm::cl::OptionCategory &getOptionCategory();

/// Parses the command line, and reads the files that it names.
std::vector<CorpusFile> readCorpus(int argc, char **argv, const char *overview);

/// Runs the cases that the command line chose, of the `numCases` that exist.
/// Prints each finding and a tally. True if nothing of ours failed.
bool runCampaign(llvm::function_ref<Outcome(uint64_t, Random &)> runCase,
                 uint64_t numCases = UINT64_MAX);

// The running case calls these.

/// What to save if the case fails from here on.
void recordInput(llvm::StringRef bytes);

/// Records `bytes`, and holds them in a file that is on no disk.
class InputFile {
public:
  explicit InputFile(llvm::StringRef bytes);
  InputFile(const InputFile &) = delete;
  InputFile &operator=(const InputFile &) = delete;
  ~InputFile();

  std::string getPath() const;

private:
  int descriptor;
};

/// What to blame if it does.
void recordStep(llvm::StringRef name);
[[noreturn]] void reportFinding(const llvm::Twine &what);

/// In this step, a crash with none of our frames in it is upstream's.
inline constexpr llvm::StringLiteral parsingStep = "parsing";

} // namespace fuzz

#endif // DTENSOR_TEST_FUZZ_CAMPAIGN_H
