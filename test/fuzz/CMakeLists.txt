# It shares the tools' objects, as it runs their steps in its own process.
add_executable(dtensor-fuzz
  Compilation.cpp
  dtensor-fuzz.cpp
  GraphMutator.cpp
  Isolation.cpp
  Programs.cpp
  TextMutator.cpp
  "$<FILTER:$<TARGET_OBJECTS:dtensor-compile>,INCLUDE,/(Cpu|ObjectFile)\\.cpp>"
  "$<FILTER:$<TARGET_OBJECTS:dtensor-run>,INCLUDE,/(Signature|Tensor)\\.cpp>")
target_link_libraries(dtensor-fuzz PRIVATE
  DTensorInitAll DTensorRuntime DTensorRuntimeInternals)
target_include_directories(dtensor-fuzz PRIVATE ${PROJECT_SOURCE_DIR}/tools)
target_compile_options(dtensor-fuzz PRIVATE
  $<TARGET_PROPERTY:DTensorPrecompiled,COMPILE_OPTIONS>)
target_precompile_headers(dtensor-fuzz REUSE_FROM DTensorPrecompiled)
