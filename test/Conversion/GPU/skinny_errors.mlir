// RUN: dtensor-opt %s --split-input-file --dtensor-outline-gpu --verify-diagnostics

#mesh = #dtensor.mesh<tp = 1>
#whole = #dtensor.layout<#mesh, [replicate]>
func.func @main(%x: memref<2x64xbf16> {dtensor.global = tensor<2x64xbf16, #whole>},
                %w: memref<64x32xbf16> {dtensor.global = tensor<64x32xbf16, #whole>})
    -> (memref<2x32xf32> {dtensor.global = tensor<2x32xf32, #whole>}) attributes {dtensor.per_rank, dtensor.mesh = #mesh} {
  %y = memref.alloc() : memref<2x32xf32>
  // expected-error @+1 {{cannot run as a skinny matmul: it has no matmul}}
  kernel.dispatch as <skinny_matmul> ins(%x, %w : memref<2x64xbf16>, memref<64x32xbf16>) outs(%y : memref<2x32xf32>) {
  ^bb0(%a: tensor<2x64xbf16>, %b: tensor<64x32xbf16>, %out: tensor<2x32xf32>):
    kernel.yield %out : tensor<2x32xf32>
  }
  return %y : memref<2x32xf32>
}

// -----

#mesh = #dtensor.mesh<tp = 1>
#whole = #dtensor.layout<#mesh, [replicate]>
func.func @main(%x: memref<2x64xbf16> {dtensor.global = tensor<2x64xbf16, #whole>},
                %w: memref<64x32xbf16> {dtensor.global = tensor<64x32xbf16, #whole>})
    -> (memref<2x32xf32> {dtensor.global = tensor<2x32xf32, #whole>}) attributes {dtensor.per_rank, dtensor.mesh = #mesh} {
  %y = memref.alloc() : memref<2x32xf32>
  // expected-error @+1 {{cannot run as a skinny matmul: each matmul must start from zero}}
  kernel.dispatch as <skinny_matmul> ins(%x, %w : memref<2x64xbf16>, memref<64x32xbf16>) outs(%y : memref<2x32xf32>) {
  ^bb0(%a: tensor<2x64xbf16>, %b: tensor<64x32xbf16>, %out: tensor<2x32xf32>):
    %sums = linalg.generic {indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (k, n)>, affine_map<(m, n, k) -> (m, n)>],
                            iterator_types = ["parallel", "parallel", "reduction"]}
        ins(%a, %b : tensor<2x64xbf16>, tensor<64x32xbf16>) outs(%out : tensor<2x32xf32>) {
    ^bb0(%p: bf16, %q: bf16, %sum: f32):
      %0 = arith.extf %p : bf16 to f32
      %1 = arith.extf %q : bf16 to f32
      %2 = arith.mulf %0, %1 : f32
      %3 = arith.addf %sum, %2 : f32
      linalg.yield %3 : f32
    } -> tensor<2x32xf32>
    kernel.yield %sums : tensor<2x32xf32>
  }
  return %y : memref<2x32xf32>
}

// -----

#mesh = #dtensor.mesh<tp = 1>
#whole = #dtensor.layout<#mesh, [replicate]>
func.func @main(%x: memref<2x64xbf16> {dtensor.global = tensor<2x64xbf16, #whole>},
                %w: memref<64x32xbf16> {dtensor.global = tensor<64x32xbf16, #whole>})
    -> (memref<2xf32> {dtensor.global = tensor<2xf32, #whole>}) attributes {dtensor.per_rank, dtensor.mesh = #mesh} {
  %zero = arith.constant 0.0 : f32
  %y = memref.alloc() : memref<2xf32>
  // expected-error @+1 {{cannot run as a skinny matmul: a matmul whose result is reduced must be yielded too}}
  kernel.dispatch as <skinny_matmul> ins(%x, %w : memref<2x64xbf16>, memref<64x32xbf16>) outs(%y : memref<2xf32>) {
  ^bb0(%a: tensor<2x64xbf16>, %b: tensor<64x32xbf16>, %out: tensor<2xf32>):
    %empty = tensor.empty() : tensor<2x32xf32>
    %zeros = linalg.generic {indexing_maps = [affine_map<(i, j) -> (i, j)>], iterator_types = ["parallel", "parallel"]}
        outs(%empty : tensor<2x32xf32>) {
    ^bb0(%old: f32):
      linalg.yield %zero : f32
    } -> tensor<2x32xf32>
    %sums = linalg.generic {indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (k, n)>, affine_map<(m, n, k) -> (m, n)>],
                            iterator_types = ["parallel", "parallel", "reduction"]}
        ins(%a, %b : tensor<2x64xbf16>, tensor<64x32xbf16>) outs(%zeros : tensor<2x32xf32>) {
    ^bb0(%p: bf16, %q: bf16, %sum: f32):
      %0 = arith.extf %p : bf16 to f32
      %1 = arith.extf %q : bf16 to f32
      %2 = arith.mulf %0, %1 : f32
      %3 = arith.addf %sum, %2 : f32
      linalg.yield %3 : f32
    } -> tensor<2x32xf32>
    %start = linalg.generic {indexing_maps = [affine_map<(i) -> (i)>], iterator_types = ["parallel"]}
        outs(%out : tensor<2xf32>) {
    ^bb0(%old: f32):
      linalg.yield %zero : f32
    } -> tensor<2xf32>
    %totals = linalg.generic {indexing_maps = [affine_map<(m, n) -> (m, n)>, affine_map<(m, n) -> (m)>], iterator_types = ["parallel", "reduction"]}
        ins(%sums : tensor<2x32xf32>) outs(%start : tensor<2xf32>) {
    ^bb0(%term: f32, %total: f32):
      %0 = arith.addf %total, %term : f32
      linalg.yield %0 : f32
    } -> tensor<2xf32>
    kernel.yield %totals : tensor<2xf32>
  }
  return %y : memref<2xf32>
}

// -----

#mesh = #dtensor.mesh<tp = 1>
#whole = #dtensor.layout<#mesh, [replicate]>
func.func @main() -> (memref<2xf32> {dtensor.global = tensor<2xf32, #whole>}) attributes {dtensor.per_rank, dtensor.mesh = #mesh} {
  %y = memref.alloc() : memref<2xf32>
  // expected-error @+1 {{cannot run as a scatter: it must yield the result of one scatter}}
  kernel.dispatch as <scatter> outs(%y : memref<2xf32>) {
  ^bb0(%out: tensor<2xf32>):
    kernel.yield %out : tensor<2xf32>
  }
  return %y : memref<2xf32>
}
