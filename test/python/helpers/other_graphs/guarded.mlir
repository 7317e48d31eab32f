// Each side of the branch fits only some lengths.
#columns = #dtensor.layout<<tp = 2>, [shard(1)]>
!T = tensor<4x3xf32>
func.func @main(%x: tensor<?x3xf32> {dtensor.name = "x", dtensor.layout = #columns}) -> (!T {dtensor.layout = #columns}) {
  %c0 = arith.constant 0 : index
  %c3 = arith.constant 3 : index
  %n = tensor.dim %x, %c0 : tensor<?x3xf32>
  %long = arith.cmpi sge, %n, %c3 : index
  %y = scf.if %long -> !T {
    %first = tensor.extract_slice %x[0, 0] [4, 3] [1, 1] : tensor<?x3xf32> to !T
    scf.yield %first : !T
  } else {
    %zeros = arith.constant dense<0.0> : !T
    %padded = tensor.insert_slice %x into %zeros[0, 0] [%n, 3] [1, 1] : tensor<?x3xf32> into !T
    scf.yield %padded : !T
  }
  return %y : !T
}
