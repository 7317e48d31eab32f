//===- Kernels.h - Device code, retargeted to the host ----------*- C++ -*-===//
//
// The device code of a program compiled with --device-code=llvm is the LLVM IR
// that would otherwise go to libdevice and NVPTX. Here its intrinsics become
// the hooks of Grid.h, and libdevice becomes libm. The fat binary of the
// runtime's own kernels is replaced by such IR of the same source.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_TEST_CUDADOUBLE_KERNELS_H
#define DTENSOR_TEST_CUDADOUBLE_KERNELS_H

#include "Grid.h"

#include <memory>

namespace llvm {
class Function;
class LLVMContext;
class Module;
} // namespace llvm

namespace cuda_double {

inline size_t countWords(size_t bytes) {
  return (bytes + sizeof(uint64_t) - 1) / sizeof(uint64_t);
}

struct Kernel : HostKernel {
  explicit Kernel(llvm::Function &source);

  /// Many kernels are never launched, so the first launch calls this.
  void compile();
  /// Returns the chip that the kernel's PTX would be for. LLVM IR names no
  /// chip, so a module that has no `griddepcontrol` stands for code from before
  /// sm_90.
  int getPtxVersion() const;

  llvm::Function &source;
  std::vector<size_t> parameterBytes;
  unsigned maxThreads = 1024;
};

class Library {
public:
  explicit Library(const char *code);
  ~Library();

  std::shared_ptr<Kernel> getKernel(const char *name);

private:
  std::unique_ptr<llvm::LLVMContext> context;
  std::unique_ptr<llvm::Module> module;
  std::map<std::string, std::shared_ptr<Kernel>> kernels;
};

} // namespace cuda_double

#endif // DTENSOR_TEST_CUDADOUBLE_KERNELS_H
