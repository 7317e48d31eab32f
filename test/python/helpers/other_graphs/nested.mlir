// A loop whose count is an argument, around a branch, around a loop. It swaps two tensors, adds up
// partial sums, and writes a row of a third tensor in each iteration.
#mesh = #dtensor.mesh<dp = 2, tp = 2>
#whole = #dtensor.layout<#mesh, [replicate, replicate]>
!T = tensor<5x5xf32>
!Rows = tensor<6x5xf32>
func.func @main(%a: !T {dtensor.name = "a", dtensor.layout = #dtensor.layout<#mesh, [shard(0), shard(1)]>},
                %b: !T {dtensor.name = "b", dtensor.layout = #dtensor.layout<#mesh, [replicate, shard(0)]>},
                %count: tensor<i64> {dtensor.name = "count", dtensor.range = array<i64: 4, 7>})
    -> (!T {dtensor.layout = #whole}, !T {dtensor.layout = #whole}, !T {dtensor.layout = #whole},
        !Rows {dtensor.layout = #whole}) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %zeros = arith.constant dense<0.0> : !T
  %blank = arith.constant dense<0.0> : !Rows
  %n64 = tensor.extract %count[] : tensor<i64>
  %n = arith.index_cast %n64 : i64 to index
  %r:4 = scf.for %i = %c0 to %n step %c1 iter_args(%p = %a, %q = %b, %sum = %zeros, %rows = %blank) -> (!T, !T, !T, !Rows) {
    %parity = arith.remui %i, %c2 : index
    %even = arith.cmpi eq, %parity, %c0 : index
    %s:2 = scf.if %even -> (!T, !T) {
      %waved = scf.for %j = %c0 to %i step %c1 iter_args(%t = %p) -> !T {
        %u = math.cos %t : !T
        scf.yield %u : !T
      }
      scf.yield %waved, %q : !T, !T
    } else {
      %product = linalg.matmul ins(%p, %q : !T, !T) outs(%zeros : !T) -> !T
      %bent = math.tanh %product : !T
      scf.yield %q, %bent : !T, !T
    }
    %more = linalg.matmul ins(%a, %s#1 : !T, !T) outs(%sum : !T) -> !T
    %row = tensor.extract_slice %p[1, 0] [1, 5] [1, 1] : !T to tensor<5xf32>
    %written = tensor.insert_slice %row into %rows[%i, 0] [1, 5] [1, 1] : tensor<5xf32> into !Rows
    scf.yield %s#0, %p, %more, %written : !T, !T, !T, !Rows
  }
  return %r#0, %r#1, %r#2, %r#3 : !T, !T, !T, !Rows
}
