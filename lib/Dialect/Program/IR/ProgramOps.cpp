//===- ProgramOps.cpp - The host code of a program ------------------------===//

#include "dtensor/Dialect/Program/IR/Program.h"

#include "mlir/IR/TypeUtilities.h"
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

/// Verifies a list of `count` sizes or strides, each a constant or an operand.
static LogicalResult verifyList(Operation *op, StringRef name, int64_t count,
                                ArrayRef<int64_t> known, ValueRange dynamic) {
  if (failed(verifyListOfOperandsOrIntegers(op, name, count, known, dynamic)))
    return failure();
  for (int64_t value : known)
    if (name == "size" && ShapedType::isStatic(value) && value < 0)
      return op->emitOpError("has the negative size ") << value;
  return success();
}

LogicalResult ViewOp::verify() {
  MemRefType type = getType();
  if (failed(verifyList(*this, "size", type.getRank(), getStaticSizes(),
                        getSizes())) ||
      failed(verifyList(*this, "stride", type.getRank(), getStaticStrides(),
                        getStrides())))
    return failure();
  if (failed(verifyCompatibleShape(getStaticSizes(), type.getShape())))
    return emitOpError("has sizes that differ from those of ") << type;
  return success();
}

LogicalResult MatmulOp::verify() {
  auto verifyStrides = [&](ArrayRef<int64_t> known, ValueRange dynamic) {
    return verifyList(*this, "stride", 3, known, dynamic);
  };
  if (failed(verifyList(*this, "size", 4, getStaticSizes(), getSizes())) ||
      failed(verifyStrides(getStaticAStrides(), getAStrides())) ||
      failed(verifyStrides(getStaticBStrides(), getBStrides())) ||
      failed(verifyStrides(getStaticCStrides(), getCStrides())))
    return failure();
  Type input = getInputType(), result = getResultType();
  if (result != input && (input.isF64() || !result.isF32()))
    return emitOpError("cannot multiply ") << input << " into " << result;
  return success();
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
