# dtensor-compile with LLVM and MLIR inside, for a machine that has neither. Their shared
# libraries would be three times as large. Only `make gpu-bundle` builds it.

get_property(libraries GLOBAL PROPERTY DTENSOR_LIBRARIES)
list(APPEND libraries DTensorToolSupport)
# By their files, since their targets would bring the shared libraries along.
list(TRANSFORM libraries REPLACE ".+" "$<TARGET_FILE:\\0>" OUTPUT_VARIABLE ours)
file(GLOB upstream ${LLVM_LIBRARY_DIR}/libMLIR*.a ${LLVM_LIBRARY_DIR}/libLLVM*.a)

add_executable(dtensor-compile-static EXCLUDE_FROM_ALL $<TARGET_OBJECTS:dtensor-compile>)
add_dependencies(dtensor-compile-static dtensor-compile)
target_link_libraries(dtensor-compile-static PRIVATE
  -Wl,--start-group ${ours} ${upstream} -Wl,--end-group -l:libz.so.1 -l:libzstd.so.1)
target_link_options(dtensor-compile-static PRIVATE LINKER:--gc-sections,--strip-all,--as-needed)
set_target_properties(dtensor-compile-static PROPERTIES LINKER_LANGUAGE CXX SKIP_BUILD_RPATH ON)
