//===- HostBuilder.h - The code of dtensor_main -----------------*- C++ -*-===//
//
// Builds a program's entry point: reading the frame, passing structs on the
// stack, and calling libraries with every status checked.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_CONVERSION_OUTLINE_HOSTBUILDER_H
#define DTENSOR_LIB_CONVERSION_OUTLINE_HOSTBUILDER_H

#include "Codegen/LoopNest.h"
#include "Program/Manifest.h"

namespace mlir::dtensor {

/// A `field` is given as its offsetof in DTensorFrame.
class HostBuilder : public CodeBuilder {
public:
  /// Adds an empty entry point to `module`.
  HostBuilder(ModuleOp module, Location loc, Manifest &manifest);
  /// Ends the entry point.
  void finish();

  Value fieldAddress(size_t field);
  Value loadField(size_t field, Type type);
  Value loadPointer(size_t field) { return loadField(field, getPointerType()); }
  /// Loads element `index` of the array of pointers that `field` points to.
  Value loadPointer(size_t field, int64_t index);
  Value null() { return LLVM::ZeroOp::create(*this, getPointerType()); }
  Value coordinate(unsigned axis);
  Value symbolicSize(unsigned index);

  /// Allocates new stack memory, which is valid until the entry point returns.
  Value allocate(size_t bytes);
  void storeAt(Value base, size_t byteOffset, Value value);
  /// Stores `values` on the stack, one every 8 bytes, and returns their
  /// address.
  Value spill(ValueRange values);
  /// Adds a constant global that holds `values`, and returns its address.
  Value addTable(ArrayRef<int32_t> values);
  void exportBytes(StringRef name, StringRef bytes);

  /// Calls an imported function. If it returns nonzero, the program returns
  /// with an error.
  void call(StringRef callee, ValueRange arguments);

  /// Emits code that records `check` as failed if `hasFailed`, unless an
  /// earlier check has failed. `builder` is this one, or that of a CPU kernel.
  void recordFailureIf(CodeBuilder &builder, Value hasFailed, Operation *check,
                       StringRef message);

  /// Like `emitLoops` and `when`, but with branches instead of scf regions,
  /// since `call` in the body must be able to branch out on an error.
  void forEach(ArrayRef<Loop> loops, const Position &start,
               function_ref<void(const Position &)> body);
  void onlyIf(Value condition, function_ref<void()> body);

private:
  Block *addBlock(TypeRange arguments = {});

  ModuleOp module;
  Manifest &manifest;
  LLVM::LLVMFuncOp entryPoint;
  Block *failureBlock;
  /// The stack slot for the status that `failureBlock` reports. As a block
  /// argument, it would take LLVM time quadratic in the number of calls.
  Value lastStatus;
  llvm::StringMap<LLVM::LLVMFuncOp> imports;
  DenseMap<Operation *, Value> checkSites;
  int64_t numTables = 0;
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_OUTLINE_HOSTBUILDER_H
