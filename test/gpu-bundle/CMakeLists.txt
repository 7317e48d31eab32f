# dtensor-compile with LLVM and MLIR inside, for a machine that has neither. Their shared
# libraries would be three times as large. It also starts sooner, so `make test` uses it.

get_property(libraries GLOBAL PROPERTY DTENSOR_LIBRARIES)
list(APPEND libraries DTensorToolSupport)
# By their files, since their targets would bring the shared libraries along.
list(TRANSFORM libraries REPLACE ".+" "$<TARGET_FILE:\\0>" OUTPUT_VARIABLE ours)
file(GLOB upstream ${LLVM_LIBRARY_DIR}/libMLIR*.a ${LLVM_LIBRARY_DIR}/libLLVM*.a)

add_executable(dtensor-compile-static EXCLUDE_FROM_ALL $<TARGET_OBJECTS:dtensor-compile>)
add_dependencies(dtensor-compile-static dtensor-compile)
target_link_libraries(dtensor-compile-static PRIVATE
  -Wl,--start-group ${ours} ${upstream} -Wl,--end-group -l:libz.so.1 -l:libzstd.so.1)
target_link_options(dtensor-compile-static PRIVATE -no-pie
  LINKER:--gc-sections,--strip-all,--as-needed)
set_target_properties(dtensor-compile-static PROPERTIES LINKER_LANGUAGE CXX SKIP_BUILD_RPATH ON)

# A folder for DTENSOR_MLIR_BUILD, which is the build with this compiler.
set(folder ${PROJECT_BINARY_DIR}/static)
file(MAKE_DIRECTORY ${folder}/bin)
file(CREATE_LINK ../lib ${folder}/lib SYMBOLIC)
file(CREATE_LINK ../../bin/dtensor-compile-static ${folder}/bin/dtensor-compile SYMBOLIC)
foreach(tool dtensor-opt dtensor-run)
  file(CREATE_LINK ../../bin/${tool} ${folder}/bin/${tool} SYMBOLIC)
endforeach()
