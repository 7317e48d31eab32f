//===- Files.h - Which file holds which argument or result ------*- C++ -*-===//
//
// A setting is a path, or `name=path`, where the name may be a position:
//
//   all.safetensors    its keys are the names
//   x=one.npy          that argument or result
//   one.npy            the first that no other setting covers
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_TOOLS_DTENSOR_RUN_FILES_H
#define DTENSOR_TOOLS_DTENSOR_RUN_FILES_H

#include "Launch.h"
#include "TensorFile.h"
#include "llvm/Support/MemoryBuffer.h"

namespace mlir::dtensor {

struct FileSetting {
  static llvm::Expected<FileSetting> parse(llvm::StringRef text);

  std::optional<std::string> name;
  std::string path;
  bool isNpy;
};

class InputFiles {
public:
  static llvm::Expected<InputFiles> open(llvm::ArrayRef<std::string> settings);

  /// Gives arguments their tensors, which live as long as this does, and gives
  /// symbolic sizes the values that those show. A checkpoint may hold more than
  /// the program takes.
  llvm::Error bind(Signature &signature) const;

private:
  struct File {
    FileSetting setting;
    std::unique_ptr<llvm::MemoryBuffer> contents;
    std::vector<StoredTensor> tensors;
  };

  std::vector<File> files;
};

/// Checks that each bound tensor has its argument's type and, unless
/// `allowRandom`, that all arguments are bound.
llvm::Error verifyBound(const Signature &signature, bool allowRandom);

class OutputFiles {
public:
  /// Refuses to overwrite any of the `inputs`.
  static llvm::Expected<OutputFiles> plan(llvm::ArrayRef<std::string> settings,
                                          llvm::ArrayRef<std::string> inputs,
                                          const Signature &signature);

  /// Writes whole tensors. A file is replaced only once it is complete.
  llvm::Error write(const Signature &signature,
                    llvm::ArrayRef<Pieces> results) const;

private:
  struct File {
    FileSetting setting;
    std::vector<size_t> results;
  };

  std::vector<File> files;
};

} // namespace mlir::dtensor

#endif // DTENSOR_TOOLS_DTENSOR_RUN_FILES_H
