// RUN: dtensor-opt %s --split-input-file --dtensor-spmd --dtensor-to-buffers=gpu --dtensor-outline-gpu | FileCheck %s

// Blocks share each of the few rows, and a second launch merges their runs.
// CHECK-LABEL: func.func @
// CHECK:       gpu.launch_func {{.*}}@top_k_bf16_
// CHECK:       gpu.launch_func {{.*}}@top_k_merge_bf16_
// CHECK-NOT:   gpu.launch_func
!X = tensor<32x128256xbf16>
!V = tensor<32x50xbf16>
!I = tensor<32x50xi64>
func.func @forward(%x: !X) -> (!V, !I) {
  %v0 = tensor.empty() : !V
  %i0 = tensor.empty() : !I
  %v, %i = compute.top_k dim 1 ins(%x : !X) outs(%v0, %i0 : !V, !I) -> !V, !I
  return %v, %i : !V, !I
}

// -----

// CUB skips the 17 bits of the index, and sorts by 16 of the key and 5 of the row.
// CHECK-LABEL: func.func @
// CHECK:       gpu.launch_func {{.*}}@sort_encode_bf16_
// CHECK:       program.radix_sort %c4104192_i64{{.*}} of %c8_i64{{.*}} bits %c17_i64{{.*}} to %c38_i64
// CHECK:       gpu.launch_func {{.*}}@sort_decode_bf16_
!X = tensor<32x128256xbf16>
!I = tensor<32x128256xi64>
func.func @forward(%x: !X) -> (!X, !I) {
  %v0 = tensor.empty() : !X
  %i0 = tensor.empty() : !I
  %v, %i = compute.top_k dim 1 ins(%x : !X) outs(%v0, %i0 : !X, !I) -> !X, !I
  return %v, %i : !X, !I
}

// -----

// One long row is scanned in parts, which start from the totals before them.
// CHECK-LABEL: func.func @
// CHECK:       gpu.launch_func {{.*}}@scan_f32_totals
// CHECK:       gpu.launch_func {{.*}}@scan_f32{{.*}} blocks in (%c126_i64
!X = tensor<128256xf32>
func.func @forward(%x: !X) -> !X {
  %y0 = tensor.empty() : !X
  %y = compute.scan <sum> dim 0 ins(%x : !X) outs(%y0 : !X) -> !X
  return %y : !X
}

// -----

// A transpose stages 64 rows of 65 words, so that a column lies in all banks.
// CHECK-LABEL: func.func @
// CHECK:       llvm.mlir.global internal @shared_16640
!X = tensor<8192x8192xf32>
func.func @forward(%x: !X) -> !X {
  %y0 = tensor.empty() : !X
  %y = linalg.transpose ins(%x : !X) outs(%y0 : !X) permutation = [1, 0]
  return %y : !X
}
