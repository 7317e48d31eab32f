//===- ProgramOps.cpp - The host code of a program ------------------------===//

#include "dtensor/Dialect/Program/IR/Program.h"

#include "mlir/Interfaces/ViewLikeInterface.h"

using namespace mlir;
using namespace mlir::program;

#include "dtensor/Dialect/Program/IR/ProgramDialect.cpp.inc"

#define GET_OP_CLASSES
#include "dtensor/Dialect/Program/IR/ProgramOps.cpp.inc"

void ProgramDialect::initialize() {
  addOperations<
#define GET_OP_LIST
#include "dtensor/Dialect/Program/IR/ProgramOps.cpp.inc"
      >();
}

LogicalResult ViewOp::verify() {
  auto verifyList = [&](StringRef name, ArrayRef<int64_t> known,
                        ValueRange dynamic) {
    return succeeded(verifyListOfOperandsOrIntegers(
        *this, name, getType().getRank(), known, dynamic));
  };
  return success(verifyList("size", getStaticSizes(), getSizes()) &&
                 verifyList("stride", getStaticStrides(), getStrides()));
}

LogicalResult MatmulOp::verify() {
  auto verifyStrides = [&](ArrayRef<int64_t> known, ValueRange dynamic) {
    return succeeded(
        verifyListOfOperandsOrIntegers(*this, "stride", 3, known, dynamic));
  };
  return success(succeeded(verifyListOfOperandsOrIntegers(
                     *this, "size", 4, getStaticSizes(), getSizes())) &&
                 verifyStrides(getStaticAStrides(), getAStrides()) &&
                 verifyStrides(getStaticBStrides(), getBStrides()) &&
                 verifyStrides(getStaticCStrides(), getCStrides()));
}

LogicalResult MatmulGroupOp::verifyRegions() {
  if (getBody()->empty() || !llvm::all_of(*getBody(), llvm::IsaPred<MatmulOp>))
    return emitOpError("needs one or more matmuls, and no other op");
  return success();
}

LogicalResult ParallelCallOp::verifySymbolUses(SymbolTableCollection &symbols) {
  auto kernel =
      symbols.lookupNearestSymbolFrom<LLVM::LLVMFuncOp>(*this, getKernelAttr());
  SmallVector<Type> expected(2, getIterations().getType());
  llvm::append_range(expected, getArgs().getTypes());
  if (!kernel || kernel.getArgumentTypes() != ArrayRef(expected))
    return emitOpError(
        "needs an 'llvm.func' that takes a begin, an end and the arguments");
  return success();
}

LogicalResult LaunchInfoOp::verify() {
  if (getKeys().size() != getCounts().size())
    return emitOpError("needs one count for each key");
  return success();
}
