//===- TensorFile.h - Tensors in .npy and safetensors files -----*- C++ -*-===//
//
// A header is not trusted: a tensor that a reader gives has exactly the bytes
// that its shape and element type need.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_TOOLS_DTENSOR_RUN_TENSORFILE_H
#define DTENSOR_TOOLS_DTENSOR_RUN_TENSORFILE_H

#include "Tensor.h"

#include <string>
#include <vector>

namespace mlir::dtensor {

/// A whole tensor, whose bytes belong to someone else.
struct StoredTensor {
  /// Fails unless `bytes` are as many as the shape needs.
  llvm::Error verifySize() const;

  /// The element at a row-major `position`.
  Number get(int64_t position) const;

  /// Its key, or the name that the command line gives it. May be empty.
  std::string name;
  /// Nothing for a type that no program takes, which only `typeName` names.
  std::optional<ElementType> type;
  std::string typeName;
  std::vector<int64_t> shape;
  llvm::StringRef bytes;
  bool isColumnMajor = false;
  bool isBigEndian = false;
};

/// Prints the type, as in `4x8xf32`.
llvm::raw_ostream &operator<<(llvm::raw_ostream &os,
                              const StoredTensor &tensor);

/// NumPy has no bf16, and stores that of ml_dtypes as two raw bytes.
llvm::Expected<StoredTensor> readNpy(llvm::StringRef file);
void writeNpy(llvm::raw_ostream &os, const StoredTensor &tensor);

llvm::Expected<std::vector<StoredTensor>> readSafetensors(llvm::StringRef file);
void writeSafetensors(llvm::raw_ostream &os,
                      llvm::ArrayRef<StoredTensor> tensors);

} // namespace mlir::dtensor

#endif // DTENSOR_TOOLS_DTENSOR_RUN_TENSORFILE_H
