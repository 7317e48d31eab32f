//===- BlankProgram.c - A program for tests to fill in --------------------===//
//
// A test writes a manifest over the marker in a copy of this library, and
// passes the program's body as its first buffer.
//
//===----------------------------------------------------------------------===//

#include "dtensor/Runtime/ProgramABI.h"

#include <stdlib.h>

typedef int32_t Body(DTensorFrame *frame, void *const *imports);

const char dtensor_manifest[4096] = "the manifest goes here";
const char dtensor_constants[4] = "abc";
void *dtensor_imports[8];

/// For the CUDA double: each block of `add` adds `amount` to its own total.
const char dtensor_device_code[] =
    "define ptx_kernel void @add(ptr %totals, i64 %amount) {\n"
    "  call void @llvm.nvvm.griddepcontrol.launch.dependents()\n"
    "  call void @llvm.nvvm.griddepcontrol.wait()\n"
    "  %block = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()\n"
    "  %total = getelementptr i64, ptr %totals, i32 %block\n"
    "  %old = load i64, ptr %total\n"
    "  %new = add i64 %old, %amount\n"
    "  store i64 %new, ptr %total\n"
    "  ret void\n"
    "}";

__attribute__((constructor)) static void showThatCodeRan(void) {
  setenv("BLANK_PROGRAM_RAN", "1", /*replace=*/1);
}

int32_t dtensor_main(DTensorFrame *frame) {
  return ((Body *)frame->buffers[0])(frame, dtensor_imports);
}
