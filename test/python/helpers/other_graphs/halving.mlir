// Halves x until its sum of squares is below 1, and counts the steps. The sum spans the ranks.
#rows = #dtensor.layout<<tp = 3>, [shard(0)]>
!T = tensor<7x4xf32>
func.func @main(%x: !T {dtensor.name = "x", dtensor.layout = #rows}) -> (!T {dtensor.layout = #rows}, tensor<i32>) {
  %none = arith.constant 0 : i32
  %step = arith.constant 1 : i32
  %one = arith.constant 1.0 : f32
  %half = arith.constant dense<0.5> : !T
  %zero = arith.constant dense<0.0> : tensor<f32>
  %r:2 = scf.while (%n = %none, %v = %x) : (i32, !T) -> (!T, i32) {
    %squares = arith.mulf %v, %v : !T
    %sum = linalg.reduce { arith.addf } ins(%squares : !T) outs(%zero : tensor<f32>) dimensions = [0, 1]
    %total = tensor.extract %sum[] : tensor<f32>
    %large = arith.cmpf oge, %total, %one : f32
    scf.condition(%large) %v, %n : !T, i32
  } do {
  ^bb0(%v: !T, %n: i32):
    %smaller = arith.mulf %v, %half : !T
    %more = arith.addi %n, %step : i32
    scf.yield %more, %smaller : i32, !T
  }
  %count = tensor.from_elements %r#1 : tensor<i32>
  return %r#0, %count : !T, tensor<i32>
}
