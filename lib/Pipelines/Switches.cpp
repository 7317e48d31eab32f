//===- Switches.cpp - Disabling optimizations by name ---------------------===//

#include "dtensor/Pipelines/Switches.h"

#include "llvm/ADT/StringExtras.h"

using namespace mlir;

static constexpr StringLiteral names[] = {
#define SWITCH(enumerator, name, help) name,
#include "dtensor/Pipelines/Switches.def"
};

StringRef dtensor::getSwitchName(Switch which) {
  return names[llvm::to_underlying(which)];
}

StringRef dtensor::describeSwitches() {
  return "The optimizations to leave out, with commas between:"
#define SWITCH(enumerator, name, help) "\n  " name ": " help
#include "dtensor/Pipelines/Switches.def"
      ;
}

bool dtensor::SwitchNameParser::parse(llvm::cl::Option &option, StringRef,
                                      StringRef text, std::string &name) {
  name = text.trim();
  if (name.empty() || llvm::is_contained(names, name))
    return false;
  return option.error("there is no optimization '" + name + "'; there are " +
                      llvm::join(ArrayRef(names), ", "));
}
