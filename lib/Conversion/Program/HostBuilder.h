//===- HostBuilder.h - The code of dtensor_main -----------------*- C++ -*-===//
//
// Builds a program's entry point: reading the frame, passing structs on the
// stack, and calling libraries with every status checked.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_CONVERSION_PROGRAM_HOSTBUILDER_H
#define DTENSOR_LIB_CONVERSION_PROGRAM_HOSTBUILDER_H

#include "Program/LoopNest.h"
#include "Program/Manifest.h"

namespace mlir::dtensor {

/// Fields are named by their offsetof in DTensorFrame.
class HostBuilder : public CodeBuilder {
public:
  /// Adds an empty entry point to `module`.
  HostBuilder(ModuleOp module, Location loc, Manifest &manifest);
  /// Ends the entry point.
  void finish();

  Value fieldAddress(size_t field);
  Value loadField(size_t field, Type type);
  Value loadPointer(size_t field) { return loadField(field, getPointerType()); }
  /// An element of the array of pointers that `field` points to.
  Value loadPointer(size_t field, int64_t index);
  Value null() { return LLVM::ZeroOp::create(*this, getPointerType()); }
  Value coordinate(unsigned axis);
  Value symbolicSize(unsigned index);

  /// Stack memory of its own, which lasts as long as the program runs.
  Value allocate(size_t bytes);
  void storeAt(Value base, size_t byteOffset, Value value);
  /// Stack memory that holds `values`, one every 8 bytes.
  Value spill(ValueRange values);
  /// The address of a constant table.
  Value addTable(ArrayRef<int32_t> values);
  void exportBytes(StringRef name, StringRef bytes);

  /// Calls an import, and ends the program unless that returns 0.
  void call(StringRef callee, ValueRange arguments);

  /// Has `builder`, this or a CPU kernel's, record the first check that fails.
  void recordFailureIf(CodeBuilder &builder, Value hasFailed, Operation *check,
                       StringRef message);

  /// As `sweep` and `when`, for bodies that `call`.
  void forEach(ArrayRef<Loop> loops, const Position &start,
               function_ref<void(const Position &)> body);
  void onlyIf(Value condition, function_ref<void()> body);

private:
  Block *addBlock(TypeRange arguments = {});

  ModuleOp module;
  Manifest &manifest;
  LLVM::LLVMFuncOp entryPoint;
  Block *failureBlock;
  /// What `failureBlock` reports, on the stack. As its argument, it would
  /// take LLVM a time quadratic in the number of calls.
  Value lastStatus;
  llvm::StringMap<LLVM::LLVMFuncOp> imports;
  DenseMap<Operation *, Value> checkSites;
  int64_t numTables = 0;
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_PROGRAM_HOSTBUILDER_H
