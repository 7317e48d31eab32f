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
/// One thread of `exchange` sums `*value` over two ranks, in a round on the
/// DTensorPeers at `peers`.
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
    "}\n"
    "%Set = type [2 x [65536 x i64]]\n"
    "define ptx_kernel void @exchange(ptr %peers, ptr %value, i64 %site) {\n"
    "  call void @llvm.nvvm.griddepcontrol.wait()\n"
    "  %rankAt = getelementptr i64, ptr %peers, i64 8\n"
    "  %waitingAt = getelementptr i64, ptr %peers, i64 9\n"
    "  %stopAt = getelementptr i64, ptr %peers, i64 10\n"
    "  %ticketsAt = getelementptr i64, ptr %peers, i64 11\n"
    "  %rank = load i64, ptr %rankAt\n"
    "  %waiting = load ptr, ptr %waitingAt\n"
    "  %stop = load ptr, ptr %stopAt\n"
    "  %number = load i64, ptr %ticketsAt\n"
    "  %next = add i64 %number, u0x100000000\n"
    "  store i64 %next, ptr %ticketsAt\n"
    "  %round = lshr i64 %number, 32\n"
    "  %set = and i64 %round, 1\n"
    "  %other = xor i64 %rank, 1\n"
    "  %ourAt = getelementptr ptr, ptr %peers, i64 %rank\n"
    "  %theirAt = getelementptr ptr, ptr %peers, i64 %other\n"
    "  %ours = load ptr, ptr %ourAt\n"
    "  %theirs = load ptr, ptr %theirAt\n"
    "  %to = getelementptr %Set, ptr %theirs, i64 %set, i64 %rank\n"
    "  %from = getelementptr %Set, ptr %ours, i64 %set, i64 %other\n"
    "  %term = load i32, ptr %value\n"
    "  %data = zext i32 %term to i64\n"
    "  %sent = or i64 %number, %data\n"
    "  store volatile i64 %sent, ptr %to\n"
    "  %places = shl i64 %site, 3\n"
    "  %place = add i64 %places, %other\n"
    "  %code = add i64 %place, 1\n"
    "  %report = or i64 %number, %code\n"
    "  br label %poll\n"
    "poll:\n"
    "  %word = load volatile i64, ptr %from\n"
    "  %seen = lshr i64 %word, 32\n"
    "  %hasCome = icmp eq i64 %seen, %round\n"
    "  br i1 %hasCome, label %done, label %miss\n"
    "miss:\n"
    "  store volatile i64 %report, ptr %waiting\n"
    "  %flag = load volatile i64, ptr %stop\n"
    "  %isStopped = icmp ne i64 %flag, 0\n"
    "  br i1 %isStopped, label %done, label %poll\n"
    "done:\n"
    "  %received = trunc i64 %word to i32\n"
    "  %sum = add i32 %term, %received\n"
    "  store i32 %sum, ptr %value\n"
    "  ret void\n"
    "}\n";

__attribute__((constructor)) static void showThatCodeRan(void) {
  setenv("BLANK_PROGRAM_RAN", "1", /*replace=*/1);
}

int32_t dtensor_main(DTensorFrame *frame) {
  return ((Body *)frame->buffers[0])(frame, dtensor_imports);
}
