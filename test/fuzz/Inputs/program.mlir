// An outlined GPU program with each kind of call.
module attributes {gpu.container_module} {
  func.func @dtensor_main() attributes {dtensor.per_rank, dtensor.mesh = #dtensor.mesh<tp = 2>} {
    %one = arith.constant 1 : i64
    %n = program.size 0 typically 16
    %rank = program.coordinate 0
    %x = program.buffer 0
    %y = program.buffer 1
    %w = program.workspace
    %site = program.site "an index is out of range"
    %word = program.failed_check
    gpu.launch_func @dtensor_device_code::@fail blocks in (%n, %one, %one) threads in (%one, %one, %one) : i64
        args(%site : i64, %word : !llvm.ptr)
    program.matmul sizes [1, %n, 8, 8] a %x [0, 8, 1] b %w [0, 1, 8] c %y [0, 8, 1] bias %w activation "gelu"
        : bf16 -> bf16
    program.matmul_group {
      program.matmul sizes [1, %n, 8, 8] a %x [0, 8, 1] b %w [0, 1, 8] c %y [0, 8, 1] accumulate : bf16 -> f32
    }
    program.radix_sort %n of %one bits %rank to %n
    program.begin_stage 1
    %in = program.view %x sizes [%n, 8] strides [8, 1] : memref<?x8xf32>
    %out = program.view %y sizes [%n, 8] strides [8, 1] : memref<?x8xf32>
    %f = collective.all_reduce <sum> %in into %out over ["tp"] : memref<?x8xf32> -> memref<?x8xf32>
    %g = collective.permute [1, 0] %in into %out over ["tp"] : memref<?x8xf32> -> memref<?x8xf32>
    collective.wait %f : memref<?x8xf32>
    collective.wait %g : memref<?x8xf32>
    compute.fallback "aten.lgamma.default" id 0 ins(%in : memref<?x8xf32>) outs(%out : memref<?x8xf32>)
    %experts = program.view %w sizes [3, 8, 8] strides [64, 8, 1] : memref<3x8x8xf32>
    %bounds = program.view %w sizes [3, 2] strides [2, 1] : memref<3x2xi64>
    compute.grouped_matmul ins(%in, %experts, %bounds : memref<?x8xf32>, memref<3x8x8xf32>, memref<3x2xi64>)
        outs(%out : memref<?x8xf32>)
    %q = program.view %x sizes [1, 2, 5, 8] strides [80, 40, 8, 1] : memref<1x2x5x8xf32>
    %l = program.view %y sizes [1, 2, 5] strides [10, 5, 1] : memref<1x2x5xf32>
    compute.attention causal scale 0.5 ins(%q, %q, %q : memref<1x2x5x8xf32>, memref<1x2x5x8xf32>, memref<1x2x5x8xf32>)
        outs(%q, %l : memref<1x2x5x8xf32>, memref<1x2x5xf32>)
    return
  }
  gpu.module @dtensor_device_code {
    gpu.func @fail(%site: i64, %word: !llvm.ptr) kernel {
      llvm.store %site, %word : i64, !llvm.ptr
      gpu.return
    }
  }
  program.manifest {target = "gpu", mesh = [{name = "tp", size = 2}], sizes = [{name = "n"}],
                    arguments = [{name = "x"}], results = [{name = "y"}]}
}
