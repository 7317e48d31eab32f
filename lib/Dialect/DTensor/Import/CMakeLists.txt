dtensor_library(DTensorImport
  ImportCalls.cpp
  ImportConstants.cpp
  ImportGlobals.cpp
  ImportLinalg.cpp
  ImportShard.cpp
  ImportTmTensor.cpp
  ImportTosa.cpp
  TmTensorSyntax.cpp
  VerifySupported.cpp
  LINK DTensorDialectUtils)
