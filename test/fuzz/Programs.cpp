//===- Programs.cpp - The readers of compiled programs --------------------===//

#include "Programs.h"

#include "Error.h"
#include "Manifest.h"
#include "dtensor-run/Signature.h"

#include <sys/mman.h>
#include <unistd.h>

using namespace llvm;
using namespace fuzz;
using ::dtensor::runtime::Descriptor;

using Program = std::unique_ptr<DTensorProgram, void (*)(DTensorProgram *)>;

/// Null if the runtime refuses `bytes`.
static Program load(StringRef bytes) {
  recordInput(bytes);
  Descriptor file(memfd_create("program", 0));
  if (write(file.get(), bytes.data(), bytes.size()) != std::ssize(bytes))
    reportFinding("cannot write the program");
  std::string path = "/proc/self/fd/" + std::to_string(file.get());
  DTensorProgram *program = nullptr;
  if (dtensorProgramLoad(path.c_str(), &program) && !*dtensorLastError())
    reportFinding("it is refused with no reason");
  return {program, dtensorProgramDestroy};
}

static std::string damage(std::string bytes, Random &random) {
  // Half of the time at either end, where the headers are.
  size_t at = random.below(bytes.size());
  if (random.oneIn(2))
    at = (bytes.size() - 128 + random.below(256)) % bytes.size();
  if (random.oneIn(2))
    bytes[at] = static_cast<char>(bytes[at] ^ (1 << random.below(8)));
  else if (random.oneIn(2))
    bytes.insert(at, "\r");
  else
    bytes.resize(at);
  return bytes;
}

Outcome fuzz::fuzzProgram(StringRef bytes, Random &random) {
  if (random.oneIn(4)) {
    if (load(damage(bytes.str(), random)))
      reportFinding("a damaged program is loaded");
    return Outcome::Refused;
  }
  Program program = load(bytes);
  if (!program)
    reportFinding(dtensorLastError());
  std::string manifest = dtensorProgramManifest(program.get());
  do {
    manifest = mutateText(manifest, random);
  } while (random.oneIn(3));
  recordInput(manifest);

  using namespace ::dtensor::runtime;
  if (statusOf([&] { Manifest::parse(manifest.c_str()); }))
    return Outcome::Invalid;
  auto signature = mlir::dtensor::Signature::parse(manifest);
  if (errorToBool(signature ? signature->setSizes(program.get(), {})
                            : signature.takeError()))
    return Outcome::Refused;
  return Outcome::Accepted;
}
