//===- AbiBuilder.h - Host code against the program ABI ---------*- C++ -*-===//
//
// The builder of the patterns that convert an outlined program. It reads the
// frame, passes structs on the stack, and calls imports with every status
// checked.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_CONVERSION_PROGRAM_ABIBUILDER_H
#define DTENSOR_LIB_CONVERSION_PROGRAM_ABIBUILDER_H

#include "Codegen/Views.h"
#include "Program/Manifest.h"
#include "Program/Symbols.h"

namespace mlir::dtensor {

/// A `field` is given as its offsetof in DTensorFrame.
class AbiBuilder : public CodeBuilder {
public:
  /// Gives the program's function the frame as its argument.
  explicit AbiBuilder(OutlinedProgram outlined);
  /// Replaces the function, all of whose ops must have been converted, with the
  /// entry point and the manifest that ProgramABI.h describes.
  void finish();

  Value fieldAddress(size_t field);
  Value loadPointer(size_t field);
  /// Loads element `index` of the array that `field` points to.
  Value loadElement(size_t field, int64_t index, Type type);
  Value null() { return LLVM::ZeroOp::create(*this, getPointerType()); }

  /// The sizes in a list that mixes constants and values.
  static SmallVector<Size, 4> getSizes(ArrayRef<int64_t> known,
                                       ValueRange dynamic);
  /// `memref` must be the result of a `program.view`.
  static View getView(Value memref);

  /// Allocates new stack memory, which is valid until the entry point returns.
  Value allocate(size_t bytes);
  /// Returns stack memory for the arguments of one call, which later calls use
  /// again. A call that needs two such areas gives them different `slot`s.
  Value getArgumentArea(size_t bytes, unsigned slot = 0);
  void storeAt(Value base, size_t byteOffset, Value value);
  /// Adds a constant global that holds `values`, and returns its address.
  Value addTable(ArrayRef<int32_t> values);

  /// Calls an imported function. If it returns nonzero, the program returns
  /// with an error.
  void call(StringRef callee, ValueRange arguments);
  /// Like `call`, with the runtime's handle before `arguments`.
  void callRuntime(StringRef callee, ValueRange arguments);

  ModuleOp module;
  Manifest manifest;
  /// Whether a pattern has reported an error.
  bool hasFailed = false;

private:
  /// Ends a block after each call, with a branch out if it has failed.
  void checkStatuses(Region &body);

  OutlinedProgram outlined;
  Value frame;
  SmallVector<LLVM::CallOp, 0> calls;
  llvm::StringMap<LLVM::LLVMFuncOp> imports;
  DenseMap<std::pair<size_t, unsigned>, Value> argumentAreas;
  int64_t numTables = 0;
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_PROGRAM_ABIBUILDER_H
