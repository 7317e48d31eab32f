dtensor_library(DTensorKernelTransforms
  Epilogue.cpp
  FoldReshapes.cpp
  FuseEpilogues.cpp
  FusePieces.cpp
  FuseRows.cpp
  GroupProducts.cpp
  OrderFloats.cpp
  Reordering.cpp
  RowGroup.cpp
  SinkConcats.cpp
  SinkScalars.cpp
  Skinny/FormSkinnyMatmuls.cpp
  Skinny/SkinnyGroup.cpp
  Skinny/SkinnyPlan.cpp
  Skinny/ViewIndices.cpp
  SortScatters.cpp
  LINK DTensorDialectUtils DTensorKernelDialect)
