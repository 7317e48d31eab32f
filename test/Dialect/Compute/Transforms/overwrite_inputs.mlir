// RUN: dtensor-opt %s --dtensor-plan-memory | FileCheck %s

!square = memref<8x8xf32>
#same = affine_map<(i, j) -> (i, j)>
#pointwise = {indexing_maps = [#same, #same], iterator_types = ["parallel", "parallel"]}
#transposing = {indexing_maps = [affine_map<(i, j) -> (j, i)>, #same], iterator_types = ["parallel", "parallel"]}

// CHECK-LABEL: @a_last_read_is_overwritten
// CHECK:       memref.alloc() : memref<256xi8>
func.func @a_last_read_is_overwritten(%x: !square) {
  %a = memref.alloc() : !square
  %b = memref.alloc() : !square
  memref.copy %x, %a : !square to !square
  linalg.generic #pointwise ins(%a : !square) outs(%b : !square) {
  ^bb0(%in: f32, %out: f32):
    %0 = arith.negf %in : f32
    linalg.yield %0 : f32
  }
  memref.copy %b, %x : !square to !square
  return
}

// CHECK-LABEL: @not_what_is_read_later
// CHECK:       memref.alloc() : memref<512xi8>
func.func @not_what_is_read_later(%x: !square) {
  %a = memref.alloc() : !square
  %b = memref.alloc() : !square
  memref.copy %x, %a : !square to !square
  linalg.generic #pointwise ins(%a : !square) outs(%b : !square) {
  ^bb0(%in: f32, %out: f32):
    %0 = arith.negf %in : f32
    linalg.yield %0 : f32
  }
  memref.copy %a, %x : !square to !square
  return
}

// CHECK-LABEL: @nor_what_is_read_in_another_order
// CHECK:       memref.alloc() : memref<512xi8>
func.func @nor_what_is_read_in_another_order(%x: !square) {
  %a = memref.alloc() : !square
  %b = memref.alloc() : !square
  memref.copy %x, %a : !square to !square
  linalg.generic #transposing ins(%a : !square) outs(%b : !square) {
  ^bb0(%in: f32, %out: f32):
    %0 = arith.negf %in : f32
    linalg.yield %0 : f32
  }
  memref.copy %b, %x : !square to !square
  return
}
