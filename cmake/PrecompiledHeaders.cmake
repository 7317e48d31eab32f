# Two thirds of compiling a pass is parsing MLIR's headers.
# So every target that uses MLIR shares one precompiled copy of them.

file(CONFIGURE OUTPUT precompiled.cpp CONTENT "")
add_library(DTensorPrecompiled OBJECT ${PROJECT_BINARY_DIR}/precompiled.cpp)
target_precompile_headers(DTensorPrecompiled PRIVATE
  <llvm/ADT/StringExtras.h>
  <llvm/ADT/TypeSwitch.h>
  <llvm/Support/FormatVariadic.h>
  <llvm/Support/JSON.h>
  <mlir/Dialect/Arith/Utils/Utils.h>
  <mlir/Dialect/ControlFlow/IR/ControlFlowOps.h>
  <mlir/Dialect/Func/IR/FuncOps.h>
  <mlir/Dialect/GPU/IR/GPUDialect.h>
  <mlir/Dialect/LLVMIR/NVVMDialect.h>
  <mlir/Dialect/Linalg/Transforms/Transforms.h>
  <mlir/Dialect/Math/IR/Math.h>
  <mlir/Dialect/Vector/IR/VectorOps.h>
  <mlir/IR/IRMapping.h>
  <mlir/IR/Matchers.h>
  <mlir/Pass/Pass.h>)

get_property(users GLOBAL PROPERTY DTENSOR_LIBRARIES)
list(REMOVE_ITEM users DTensorSharding) # It includes nothing of MLIR's.
list(APPEND users DTensorPlugin dtensor-compile dtensor-opt)
foreach(target DTensorPrecompiled ${users})
  # Their flags must be the same, and ccache needs a file that has no dates in it.
  target_compile_options(${target} PRIVATE -fPIC $<$<CONFIG:Release>:-O1>
    $<$<CONFIG:Debug>:-O0>
    "$<$<CXX_COMPILER_ID:Clang>:SHELL:-Xclang -fno-pch-timestamp>")
endforeach()
foreach(target ${users})
  target_precompile_headers(${target} REUSE_FROM DTensorPrecompiled)
endforeach()
