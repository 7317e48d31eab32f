// RUN: dtensor-opt %s --dtensor-prepare-losses --dtensor-split-backward | FileCheck %s

#replicate = #dtensor.layout<<tp = 2>, [replicate]>
!H = tensor<4096x64xf32, #replicate>
!W = tensor<64x32000xf32, #replicate>
!Logits = tensor<4096x32000xf32, #replicate>
!Top = tensor<4096xf32, #replicate>
#transposed = affine_map<(d, v, t) -> (t, d)>
#rhs = affine_map<(d, v, t) -> (t, v)>
#out = affine_map<(d, v, t) -> (d, v)>
#matmul = {indexing_maps = [affine_map<(t, v, d) -> (t, d)>, affine_map<(t, v, d) -> (d, v)>, affine_map<(t, v, d) -> (t, v)>],
           iterator_types = ["parallel", "parallel", "reduction"]}
func.func @forward(%h: !H, %w: !W, %lowest: !Top, %dtop: !Top {dtensor.tangent_of = 0})
    -> (!Top, !W {dtensor.gradient_of = 1}) {
  %zero = arith.constant 0.0 : f32
  %wide = tensor.empty() : !Logits
  %zeros = linalg.fill ins(%zero : f32) outs(%wide : !Logits) -> !Logits
  %logits = linalg.generic #matmul ins(%h, %w : !H, !W) outs(%zeros : !Logits) {
  ^bb0(%a: f32, %b: f32, %sum: f32):
    %term = arith.mulf %a, %b : f32
    %new = arith.addf %sum, %term : f32
    linalg.yield %new : f32
  } -> !Logits
  %top = linalg.reduce { arith.maximumf } ins(%logits : !Logits) outs(%lowest : !Top) dimensions = [1]
  %spread = linalg.broadcast ins(%dtop : !Top) outs(%wide : !Logits) dimensions = [1]
  %dlogits = linalg.mul ins(%logits, %spread : !Logits, !Logits) outs(%wide : !Logits) -> !Logits
  %empty = tensor.empty() : !W
  %none = linalg.fill ins(%zero : f32) outs(%empty : !W) -> !W
  %dw = linalg.contract indexing_maps = [#transposed, #rhs, #out] ins(%h, %dlogits : !H, !Logits) outs(%none : !W) -> !W
  return %top, %dw : !Top, !W
}

// The gradient is not one number, so the backward computes the logits again.
// CHECK:     func.func @forward
// CHECK-NOT: dtensor.saved
// CHECK:     chunks = 16
// CHECK:     func.func @backward
// CHECK:     chunks = 16
