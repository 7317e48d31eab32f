# DTENSOR_SANITIZE instruments our code. libMLIR, libLLVM and compiled programs
# stay as they are. The presets `sanitize` and `tsan` set it.

set(DTENSOR_SANITIZE "" CACHE STRING "Clang's sanitizers, such as address,undefined")
if(NOT DTENSOR_SANITIZE)
  return()
endif()

# Hidden inline functions keep libMLIR from calling our instrumented copies.
add_compile_options(-fsanitize=${DTENSOR_SANITIZE} -fno-sanitize-recover=all
  -fno-omit-frame-pointer -fvisibility-inlines-hidden)
add_link_options(-fsanitize=${DTENSOR_SANITIZE})

if(DTENSOR_SANITIZE MATCHES "address")
  # Libraries that are linked with --no-undefined need a shared runtime.
  execute_process(
    COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=libclang_rt.asan-${CMAKE_SYSTEM_PROCESSOR}.so
    OUTPUT_VARIABLE runtime OUTPUT_STRIP_TRAILING_WHITESPACE)
  get_filename_component(folder ${runtime} DIRECTORY)
  add_link_options(-shared-libsan LINKER:-rpath,${folder})
endif()
