//===- Isolation.cpp - Running cases that may crash -----------------------===//

#include "Isolation.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/Errno.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/Signals.h"

#include <array>
#include <csignal>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

using namespace llvm;

/// libMLIR is not instrumented, so it would not undo the poisoning that our
/// copies of its allocators' inline code do.
// NOLINTNEXTLINE(bugprone-reserved-identifier, readability-identifier-naming)
extern "C" const char *__asan_default_options() {
  return "allow_user_poisoning=0:detect_leaks=0:handle_abort=1:handle_sigill=1:"
         "hard_rss_limit_mb=4096";
}
// NOLINTNEXTLINE(bugprone-reserved-identifier, readability-identifier-naming)
extern "C" const char *__ubsan_default_options() {
  return "print_stacktrace=1";
}

/// CPU time, so that a busy machine finds no hang.
static constexpr time_t secondsForACase = 20;
/// A context never frees what it has made.
static constexpr uint64_t casesForAChild = 200;

namespace {
/// In memory that the children share with their parent.
struct Progress {
  uint64_t current;
  std::array<uint64_t, 3> outcomes;
  bool isReading;
  size_t inputSize;
  std::array<char, 16 << 20> input;
};
} // namespace

static Progress *progress;

void fuzz::recordInput(StringRef bytes) {
  progress->inputSize = std::min(bytes.size(), progress->input.size());
  llvm::copy(bytes.take_front(progress->inputSize), progress->input.begin());
}

void fuzz::setIsReading(bool isReading) { progress->isReading = isReading; }

void fuzz::reportFinding(const Twine &what) {
  if (progress)
    setIsReading(false);
  errs() << "finding: " << what << "\n";
  _exit(EXIT_FAILURE);
}

static void stopHang(int) {
  constexpr StringLiteral message = "finding: it does not end\n";
  std::ignore = write(STDERR_FILENO, message.data(), message.size());
  abort();
}

[[noreturn]] static void
runChild(uint64_t end, int log, function_ref<fuzz::Outcome(uint64_t)> runCase) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  dup2(log, STDERR_FILENO);
#if !LLVM_ADDRESS_SANITIZER_BUILD
  sys::PrintStackTraceOnErrorSignal("");
  rlimit memory = {rlim_t{4} << 30, rlim_t{4} << 30};
  setrlimit(RLIMIT_DATA, &memory);
#endif
  std::signal(SIGPROF, stopHang);
  for (; progress->current < end; ++progress->current) {
    std::ignore = ftruncate(log, 0);
    itimerval timer = {{}, {secondsForACase, 0}};
    setitimer(ITIMER_PROF, &timer, nullptr);
    progress->inputSize = 0;
    progress->isReading = false;
    ++progress->outcomes[static_cast<size_t>(runCase(progress->current))];
  }
  _exit(EXIT_SUCCESS);
}

static bool isUpstreams(StringRef log) {
  bool hasNames = log.contains("fuzz::");
  return progress->isReading && hasNames &&
         none_of(ArrayRef<StringRef>{"mlir::dtensor::", "mlir::collective::",
                                     "mlir::compute::", "mlir::kernel::"},
                 [&](StringRef ours) { return log.contains(ours); });
}

static void save(const Twine &path, StringRef bytes) {
  if (Error error = writeToOutput(path.str(), [&](raw_ostream &stream) {
        stream << bytes;
        return Error::success();
      }))
    errs() << toString(std::move(error)) << "\n";
}

bool fuzz::runIsolated(const Campaign &campaign,
                       function_ref<Outcome(uint64_t)> runCase) {
  void *shared = mmap(nullptr, sizeof(Progress), PROT_READ | PROT_WRITE,
                      MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  int log = memfd_create("log", 0);
  if (shared == MAP_FAILED || log < 0 || fcntl(log, F_SETFL, O_APPEND) != 0)
    reportFatalUsageError(Twine("cannot share memory: ") + sys::StrError());
  progress = static_cast<Progress *>(shared);
  progress->current = campaign.firstCase;

  uint64_t end = campaign.firstCase + campaign.numCases;
  unsigned ours = 0, upstreams = 0;
  while (progress->current < end && ours < campaign.maxFindings) {
    outs().flush();
    pid_t child = fork();
    if (child == 0)
      runChild(std::min(end, progress->current + casesForAChild), log, runCase);
    int status = 0;
    if (child < 0 || sys::RetryAfterSignal(-1, waitpid, child, &status, 0) < 0)
      reportFatalUsageError(Twine("cannot run a child: ") + sys::StrError());
    if (status == 0)
      continue;

    auto output = MemoryBuffer::getFileAsStream("/proc/self/fd/" + Twine(log));
    StringRef text = output ? (*output)->getBuffer() : "";
    bool isOurs = !isUpstreams(text);
    ++(isOurs ? ours : upstreams);
    std::string path = formatv("{0}/{1}{2}", campaign.folder,
                               isOurs ? "" : "upstream-", progress->current++);
    std::ignore = sys::fs::create_directories(campaign.folder);
    save(path + ".input", {progress->input.data(), progress->inputSize});
    save(path + ".log", text);
    outs() << path << ".log: " << text.trim().split('\n').first.take_front(200)
           << "\n";
  }
  auto [invalid, refused, accepted] = progress->outcomes;
  outs() << formatv("{0} cases: {1} invalid, {2} refused, {3} accepted; {4} "
                    "findings, and {5} in upstream's readers\n",
                    progress->current - campaign.firstCase, invalid, refused,
                    accepted, ours, upstreams);
  return ours == 0;
}
