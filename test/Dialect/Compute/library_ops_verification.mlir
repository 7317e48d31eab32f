// RUN: dtensor-opt %s --split-input-file --verify-diagnostics

func.func @no_bounds(%x: memref<9x4xf32>) {
  // expected-error @+1 {{takes 3 ins and 1 out}}
  compute.grouped_matmul ins(%x, %x : memref<9x4xf32>, memref<9x4xf32>) outs(%x : memref<9x4xf32>)
  return
}

// -----

func.func @groups_differ(%x: memref<9x4xf32>, %w: memref<3x4x4xf32>, %b: memref<2x2xi64>) {
  // expected-error @+1 {{needs the size 3 in dimension 0 of its bounds, 'memref<2x2xi64>'}}
  compute.grouped_matmul ins(%x, %w, %b : memref<9x4xf32>, memref<3x4x4xf32>, memref<2x2xi64>) outs(%x : memref<9x4xf32>)
  return
}

// -----

func.func @result_of_another_type(%x: memref<9x4xf16>, %w: memref<3x4x4xf16>, %b: memref<3x2xi64>, %y: memref<9x4xbf16>) {
  // expected-error @+1 {{cannot take elements of type 'bf16' in its result; use 'f32'}}
  compute.grouped_matmul ins(%x, %w, %b : memref<9x4xf16>, memref<3x4x4xf16>, memref<3x2xi64>) outs(%y : memref<9x4xbf16>)
  return
}

// -----

func.func @terms_give_a_matrix_for_each_group(%x: memref<4x4xf32>, %b: memref<3x2xi64>) {
  // expected-error @+1 {{needs 3 dimensions in its result}}
  compute.grouped_matmul ins(%x, %x, %b : memref<4x4xf32>, memref<4x4xf32>, memref<3x2xi64>) outs(%x : memref<4x4xf32>)
  return
}

// -----

#same = affine_map<(i, j) -> (i, j)>
func.func @groups_innermost(%x: memref<9x4xf32>, %w: memref<4x4x3xf32>, %b: memref<3x2xi64>) {
  // expected-error @+1 {{cannot take 'memref<4x4x3xf32>' stored as affine_map<(d0, d1, d2) -> (d1, d2, d0)>}}
  compute.grouped_matmul {storage_maps = [#same, affine_map<(g, k, n) -> (k, n, g)>, #same, #same]}
      ins(%x, %w, %b : memref<9x4xf32>, memref<4x4x3xf32>, memref<3x2xi64>) outs(%x : memref<9x4xf32>)
  return
}

// -----

func.func @too_few_maps(%x: memref<9x4xf32>, %w: memref<3x4x4xf32>, %b: memref<3x2xi64>) {
  // expected-error @+1 {{has 0 storage maps for 4 operands}}
  compute.grouped_matmul {storage_maps = []}
      ins(%x, %w, %b : memref<9x4xf32>, memref<3x4x4xf32>, memref<3x2xi64>) outs(%x : memref<9x4xf32>)
  return
}

// -----

!Q = memref<1x3x5x8xf32>
!K = memref<1x2x?x8xf32>
func.func @heads_do_not_divide(%q: !Q, %k: !K, %lse: memref<1x3x5xf32>) {
  // expected-error @+1 {{cannot share 2 key heads among 3 heads}}
  compute.attention scale 1.0 ins(%q, %k, %k : !Q, !K, !K) outs(%q, %lse : !Q, memref<1x3x5xf32>)
  return
}

// -----

!Q = memref<1x3x5x8xf32>
func.func @mask_does_not_broadcast(%q: !Q, %mask: memref<1x1x1x4xi1>, %lse: memref<1x3x5xf32>) {
  // expected-error @+1 {{needs the size 5 in dimension 3 of its mask}}
  compute.attention scale 1.0 ins(%q, %q, %q, %mask : !Q, !Q, !Q, memref<1x1x1x4xi1>) outs(%q, %lse : !Q, memref<1x3x5xf32>)
  return
}

// -----

!Q = memref<1x3x5x8xi32>
func.func @integers(%q: !Q) {
  // expected-error @+1 {{cannot work on 'memref<1x3x5x8xi32>'}}
  compute.attention scale 1.0 ins(%q, %q, %q : !Q, !Q, !Q) outs(%q, %q : !Q, !Q)
  return
}

// -----

!Q = memref<1x3x5x8xf32>
func.func @backward_without_the_forwards_results(%q: !Q) {
  // expected-error @+1 {{takes 6 ins, an optional mask, and 3 outs}}
  compute.attention_backward scale 1.0 ins(%q, %q, %q, %q : !Q, !Q, !Q, !Q) outs(%q, %q, %q : !Q, !Q, !Q)
  return
}

// -----

!Q = memref<1x3x5x8xf32>
func.func @window_without_causality(%q: !Q, %lse: memref<1x3x5xf32>) {
  // expected-error @+1 {{must be causal to have a window or offsets}}
  compute.attention window 2 scale 1.0 ins(%q, %q, %q : !Q, !Q, !Q) outs(%q, %lse : !Q, memref<1x3x5xf32>)
  return
}

// -----

!Q = memref<1x3x5x8xf32>
func.func @lengths_of_another_batch(%q: !Q, %n: memref<2xi64>, %lse: memref<1x3x5xf32>) {
  // expected-error @+1 {{needs the size 1 in dimension 0 of its lengths}}
  compute.attention lengths scale 1.0 ins(%q, %q, %q, %n : !Q, !Q, !Q, memref<2xi64>) outs(%q, %lse : !Q, memref<1x3x5xf32>)
  return
}

// -----

!Q = memref<1x3x5x8xf32>
func.func @dropout_without_a_seed(%q: !Q, %lse: memref<1x3x5xf32>) {
  // expected-error @+1 {{takes 4 ins, an optional mask, and 2 outs}}
  compute.attention dropout 0.5 scale 1.0 ins(%q, %q, %q : !Q, !Q, !Q) outs(%q, %lse : !Q, memref<1x3x5xf32>)
  return
}

// -----

!Q = memref<1x3x5x8xf32>
func.func @dropout_of_everything(%q: !Q, %seed: memref<i64>, %lse: memref<1x3x5xf32>) {
  // expected-error @+1 {{needs a dropout in [0, 1)}}
  compute.attention dropout 1.0 scale 1.0 ins(%q, %q, %q, %seed : !Q, !Q, !Q, memref<i64>) outs(%q, %lse : !Q, memref<1x3x5xf32>)
  return
}

// -----

!I = memref<2x1x4x6xf32>
!F = memref<1x4x4x3xf32>
func.func @stops_do_not_fit(%x: !I, %w: !F) {
  // expected-error @+1 {{cannot have 6 stops in spatial dimension 0, whose size is 6}}
  compute.convolution strides [2] padding [1] dilations [1] ins(%x, %w : !I, !F) outs(%x : !I)
  return
}

// -----

!I = memref<2x1x4x6xf32>
!F = memref<1x4x4x3xf32>
func.func @no_stride(%x: !I, %w: !F) {
  // expected-error @+1 {{needs a static window, a stride and a dilation from 1}}
  compute.convolution strides [0] padding [1] dilations [1] ins(%x, %w : !I, !F) outs(%x : !I)
  return
}

// -----

!I = memref<2x1x4x6xf32>
!F = memref<1x4x4x3xf32>
func.func @no_padding(%x: !I, %w: !F) {
  // expected-error @+1 {{needs a stride, a padding and a dilation for each of one to three dimensions}}
  compute.convolution strides [1] padding [] dilations [1] ins(%x, %w : !I, !F) outs(%x : !I)
  return
}

// -----

!I = memref<2x1x4x6xf32>
!F = memref<1x4x4x3xf32>
func.func @two_results(%x: !I, %w: !F) {
  // expected-error @+1 {{cannot be both for_image and for_weight}}
  compute.convolution for_image for_weight strides [1] padding [1] dilations [1] ins(%x, %w : !I, !F) outs(%x : !I)
  return
}

// -----

!I = memref<2x1x4x6xf32>
!F = memref<1x4x4x3xf32>
func.func @no_weight(%x: !I, %w: !F) {
  // expected-error @+1 {{takes 2 ins and 1 out}}
  compute.convolution strides [1] padding [1] dilations [1] ins(%x : !I) outs(%x : !I)
  return
}
