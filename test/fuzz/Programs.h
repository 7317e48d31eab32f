//===- Programs.h - The readers of compiled programs ------------*- C++ -*-===//

#ifndef DTENSOR_TEST_FUZZ_PROGRAMS_H
#define DTENSOR_TEST_FUZZ_PROGRAMS_H

#include "Isolation.h"
#include "Mutators.h"

namespace fuzz {

/// Gives the loader a damaged copy of `program`, which it must refuse; or gives
/// the runtime's and dtensor-run's readers a changed copy of its manifest.
Outcome fuzzProgram(llvm::StringRef program, Random &random);

} // namespace fuzz

#endif // DTENSOR_TEST_FUZZ_PROGRAMS_H
