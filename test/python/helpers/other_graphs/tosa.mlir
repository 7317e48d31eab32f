// A convolution and a pool, a loop of matmuls that runs `count` times, and a branch on the result.
#mesh = #dtensor.mesh<tp = 2>
!H = tensor<1x4x12xf32>
!W = tensor<1x12x12xf32>
func.func @main(%images: tensor<4x4x4x2xf32> {dtensor.name = "images", dtensor.layout = #dtensor.layout<#mesh, [shard(0)]>},
                %filter: tensor<3x3x3x2xf32> {dtensor.name = "filter"},
                %w: !W {dtensor.name = "w", dtensor.layout = #dtensor.layout<#mesh, [shard(2)]>},
                %count: tensor<i32> {dtensor.name = "count", dtensor.range = array<i64: 2, 4>})
    -> (!H {dtensor.layout = #dtensor.layout<#mesh, [replicate]>}) {
  %zp = "tosa.const"() {values = dense<0.0> : tensor<1xf32>} : () -> tensor<1xf32>
  %bias = "tosa.const"() {values = dense<[0.5, -0.5, 0.25]> : tensor<3xf32>} : () -> tensor<3xf32>
  %conv = tosa.conv2d %images, %filter, %bias, %zp, %zp
      {acc_type = f32, pad = array<i64: 1, 1, 1, 1>, stride = array<i64: 1, 1>, dilation = array<i64: 1, 1>}
      : (tensor<4x4x4x2xf32>, tensor<3x3x3x2xf32>, tensor<3xf32>, tensor<1xf32>, tensor<1xf32>) -> tensor<4x4x4x3xf32>
  %pool = tosa.max_pool2d %conv {kernel = array<i64: 2, 2>, pad = array<i64: 0, 0, 0, 0>, stride = array<i64: 2, 2>}
      : (tensor<4x4x4x3xf32>) -> tensor<4x2x2x3xf32>
  %shape = tosa.const_shape {values = dense<[1, 4, 12]> : tensor<3xindex>} : () -> !tosa.shape<3>
  %flat = tosa.reshape %pool, %shape : (tensor<4x2x2x3xf32>, !tosa.shape<3>) -> !H
  %start = "tosa.const"() {values = dense<0> : tensor<i32>} : () -> tensor<i32>
  %r:3 = tosa.while_loop (%i = %start, %h = %flat, %v = %w) : (tensor<i32>, !H, !W) -> (tensor<i32>, !H, !W) {
    %more = tosa.greater %count, %i : (tensor<i32>, tensor<i32>) -> tensor<i1>
    tosa.yield %more : tensor<i1>
  } do {
  ^bb0(%i: tensor<i32>, %h: !H, %v: !W):
    %one = "tosa.const"() {values = dense<1> : tensor<i32>} : () -> tensor<i32>
    %next = tosa.add %i, %one : (tensor<i32>, tensor<i32>) -> tensor<i32>
    %product = tosa.matmul %h, %v, %zp, %zp : (!H, !W, tensor<1xf32>, tensor<1xf32>) -> !H
    %bent = tosa.tanh %product : (!H) -> !H
    tosa.yield %next, %bent, %v : tensor<i32>, !H, !W
  }
  %two = "tosa.const"() {values = dense<2> : tensor<i32>} : () -> tensor<i32>
  %many = tosa.greater %r#0, %two : (tensor<i32>, tensor<i32>) -> tensor<i1>
  %y = tosa.cond_if %many (%h = %r#1) : tensor<i1> (!H) -> !H {
  ^bb0(%h: !H):
    %sums = tosa.reduce_sum %h {axis = 2 : i32} : (!H) -> tensor<1x4x1xf32>
    %less = tosa.sub %h, %sums : (!H, tensor<1x4x1xf32>) -> !H
    tosa.yield %less : !H
  } else {
  ^bb0(%h: !H):
    %soft = tosa.sigmoid %h : (!H) -> !H
    tosa.yield %soft : !H
  }
  return %y : !H
}
