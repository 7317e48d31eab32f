//===- Program.h - The program dialect --------------------------*- C++ -*-===//
//
// The ops of a program's host code, between outlining and the LLVM dialect.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_DIALECT_PROGRAM_IR_PROGRAM_H
#define DTENSOR_DIALECT_PROGRAM_IR_PROGRAM_H

#include "mlir/Bytecode/BytecodeOpInterface.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/OpImplementation.h"
#include "mlir/Interfaces/InferTypeOpInterface.h"
#include "mlir/Interfaces/SideEffectInterfaces.h"

#include "dtensor/Dialect/Program/IR/ProgramDialect.h.inc"

#define GET_OP_CLASSES
#include "dtensor/Dialect/Program/IR/ProgramOps.h.inc"

#endif // DTENSOR_DIALECT_PROGRAM_IR_PROGRAM_H
