//===- Imports.h - The functions that programs call -------------*- C++ -*-===//
//
// A CPU program gets the host transport and our matrix products. A GPU program
// gets NVIDIA's libraries, which are loaded when the first one asks for them.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_RUNTIME_IMPORTS_H
#define DTENSOR_LIB_RUNTIME_IMPORTS_H

#include <string>

namespace dtensor::runtime {

/// Both return null if there is no such function. The second fails if the
/// library that should have it cannot be loaded.
void *findCpuImport(const std::string &name);
void *findGpuImport(const std::string &name);

} // namespace dtensor::runtime

#endif // DTENSOR_LIB_RUNTIME_IMPORTS_H
