dtensor_library(DTensorCollectiveTransforms
  Bucket.cpp
  Chunk.cpp
  Chunking.cpp
  Estimates.cpp
  FinishSchedule.cpp
  FormExchanges.cpp
  Overlap.cpp
  LINK DTensorDialectUtils)
