// RUN: dtensor-opt %s --split-input-file --verify-diagnostics

func.func @f(%p: !llvm.ptr, %n: i64) {
  // expected-error @+1 {{whose value is non-negative}}
  %x = program.buffer -1
  return
}

// -----

func.func @f(%p: !llvm.ptr, %n: i64) {
  // expected-error @+1 {{expected 2 size values, got 1}}
  %x = program.view %p sizes [8] strides [8, 1] : memref<8x8xf32>
  return
}

// -----

func.func @f(%p: !llvm.ptr, %n: i64) {
  // expected-error @+1 {{expected 2 stride values, got 1}}
  %x = program.view %p sizes [8, 8] strides [1] : memref<8x8xf32>
  return
}

// -----

func.func @f(%p: !llvm.ptr, %n: i64) {
  // expected-error @+1 {{has sizes that differ from those of 'memref<8xf32>'}}
  %x = program.view %p sizes [4] strides [1] : memref<8xf32>
  return
}

// -----

func.func @f(%p: !llvm.ptr, %n: i64) {
  // expected-error @+1 {{expected 4 size values, got 3}}
  program.matmul sizes [8, 8, 8] a %p [0, 8, 1] b %p [0, 8, 1] c %p [0, 8, 1] : f32 -> f32
  return
}

// -----

func.func @f(%p: !llvm.ptr, %n: i64) {
  // expected-error @+1 {{has the negative size -8}}
  program.matmul sizes [1, -8, 8, 8] a %p [0, 8, 1] b %p [0, 8, 1] c %p [0, 8, 1] : f32 -> f32
  return
}

// -----

func.func @f(%p: !llvm.ptr, %n: i64) {
  // expected-error @+1 {{expected 3 stride values, got 2}}
  program.matmul sizes [1, 8, 8, 8] a %p [0, 8, 1] b %p [0, 8, 1] c %p [8, 1] : f32 -> f32
  return
}

// -----

func.func @f(%p: !llvm.ptr, %n: i64) {
  // expected-error @+1 {{cannot multiply 'f32' into 'bf16'}}
  program.matmul sizes [1, 8, 8, 8] a %p [0, 8, 1] b %p [0, 8, 1] c %p [0, 8, 1] : f32 -> bf16
  return
}

// -----

func.func @f(%p: !llvm.ptr, %n: i64) {
  // expected-error @+1 {{`relu` or `gelu`}}
  program.matmul sizes [1, 8, 8, 8] a %p [0, 8, 1] b %p [0, 8, 1] c %p [0, 8, 1] activation "silu" : f32 -> f32
  return
}

// -----

func.func @f(%p: !llvm.ptr, %n: i64) {
  // expected-error @+1 {{needs one or more matmuls, and no other op}}
  program.matmul_group {
    program.begin_stage 1
  }
  return
}

// -----

func.func @f(%p: !llvm.ptr, %n: i64) {
  // expected-error @+1 {{needs an 'llvm.func' that takes a begin, an end and the arguments}}
  program.parallel_call @missing() iterations %n work %n
  return
}

// -----

llvm.func @kernel(!llvm.ptr)
func.func @f(%p: !llvm.ptr, %n: i64) {
  // expected-error @+1 {{needs an 'llvm.func' that takes a begin, an end and the arguments}}
  program.parallel_call @kernel(%p) iterations %n work %n : !llvm.ptr
  return
}

// -----

func.func @f(%p: !llvm.ptr, %n: i64) {
  // expected-error @+1 {{`compute` or `collective`}}
  program.record_event 0 on "copy"
  return
}

// -----

func.func @f(%p: !llvm.ptr, %n: i64) {
  %true = arith.constant true
  // expected-error @+1 {{needs one count for each key}}
  program.launch_info "kernel" "exp" if %true ["Bytes", "Flops"] (%n)
  return
}

// -----

func.func @f(%p: !llvm.ptr, %n: i64) {
  // expected-error @+1 {{expects parent op 'builtin.module'}}
  program.manifest {}
  return
}
