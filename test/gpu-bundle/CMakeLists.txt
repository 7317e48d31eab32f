# The bundle's libraries, in lib/gpu-bundle. They need only the C library.

set(runtime ${PROJECT_SOURCE_DIR}/lib/Runtime)

function(bundle_library target name exports)
  add_library(${target} SHARED ${ARGN})
  target_link_libraries(${target} PRIVATE DTensorRuntimeInternals)
  target_link_options(${target} PRIVATE -static-libstdc++ -static-libgcc
    LINKER:-Bsymbolic,--as-needed,--gc-sections,--strip-debug,--version-script=${exports})
  set_target_properties(${target} PROPERTIES OUTPUT_NAME ${name}
    LIBRARY_OUTPUT_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/gpu-bundle
    SKIP_BUILD_RPATH ON)
endfunction()

bundle_library(BundleRuntime DTensorRuntime ${runtime}/Exports.map
  ${runtime}/Runtime.cpp)

# The runtime that it names is the one that loads it.
bundle_library(StagedNccl nccl ${CMAKE_CURRENT_SOURCE_DIR}/StagedNccl.map StagedNccl.cpp)
target_link_libraries(StagedNccl PRIVATE BundleRuntime)
set_target_properties(StagedNccl PROPERTIES SUFFIX .so.2)
