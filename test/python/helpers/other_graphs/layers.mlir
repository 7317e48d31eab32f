// Stacked MLPs with a residual. The plan reaches the call inside the loop.
dtensor.plan #dtensor.mesh<tp = 2> strict {
  dtensor.boundary "" parameters {up = [shard(2)], down = [shard(1)]}
  dtensor.boundary "mlp" inputs {x = <declared [replicate] wanted [replicate]>} outputs <wanted [replicate] local>
}
!X = tensor<?x6xf32>
!H = tensor<?x9xf32>
func.func private @mlp(%x: !X {dtensor.name = "x"}, %up: tensor<6x9xf32>, %down: tensor<9x6xf32>) -> !X {
  %c0 = arith.constant 0 : index
  %zero = arith.constant 0.0 : f32
  %n = tensor.dim %x, %c0 : !X
  %h0 = tensor.empty(%n) : !H
  %h1 = linalg.fill ins(%zero : f32) outs(%h0 : !H) -> !H
  %h2 = linalg.matmul ins(%x, %up : !X, tensor<6x9xf32>) outs(%h1 : !H) -> !H
  %h = math.tanh %h2 : !H
  %y0 = tensor.empty(%n) : !X
  %y1 = linalg.fill ins(%zero : f32) outs(%y0 : !X) -> !X
  %y = linalg.matmul ins(%h, %down : !H, tensor<9x6xf32>) outs(%y1 : !X) -> !X
  return %y : !X
}
func.func @main(%x: !X {dtensor.name = "x"},
                %ups: tensor<4x6x9xf32> {dtensor.parameter = ["up"]},
                %downs: tensor<4x9x6xf32> {dtensor.parameter = ["down"]}) -> !X {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c4 = arith.constant 4 : index
  %y = scf.for %i = %c0 to %c4 step %c1 iter_args(%h = %x) -> !X {
    %up = tensor.extract_slice %ups[%i, 0, 0] [1, 6, 9] [1, 1, 1] : tensor<4x6x9xf32> to tensor<6x9xf32>
    %down = tensor.extract_slice %downs[%i, 0, 0] [1, 9, 6] [1, 1, 1] : tensor<4x9x6xf32> to tensor<9x6xf32>
    %delta = func.call @mlp(%h, %up, %down) : (!X, tensor<6x9xf32>, tensor<9x6xf32>) -> !X
    %next = arith.addf %h, %delta : !X
    scf.yield %next : !X
  }
  return %y : !X
}
