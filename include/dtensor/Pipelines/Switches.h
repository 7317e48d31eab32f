//===- Switches.h - Disabling optimizations by name -------------*- C++ -*-===//
//
// Any of them may be disabled without changing what a program computes, up to
// rounding. Switches.def is the table.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_PIPELINES_SWITCHES_H
#define DTENSOR_PIPELINES_SWITCHES_H

#include "mlir/Support/LLVM.h"
#include "llvm/Support/CommandLine.h"

namespace mlir::dtensor {

enum class Switch : uint8_t {
#define SWITCH(enumerator, name, help) enumerator,
#include "dtensor/Pipelines/Switches.def"
};

StringRef getSwitchName(Switch which);

/// The help of a `disable` option, with a line for each switch.
StringRef describeSwitches();

/// Parses one name of a `disable` option, and lists them all if it is unknown.
struct SwitchNameParser : llvm::cl::parser<std::string> {
  using parser::parser;

  /// True on an error.
  bool parse(llvm::cl::Option &option, StringRef optionName, StringRef text,
             std::string &name);
};

} // namespace mlir::dtensor

#endif // DTENSOR_PIPELINES_SWITCHES_H
