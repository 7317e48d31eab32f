# The project's helpers for TableGen and for libraries that use MLIR.

add_custom_target(dtensor-headers)

# dtensor_tablegen(<file.td> <output> <flags> [<output> <flags>]...)
function(dtensor_tablegen definitions)
  set(LLVM_TARGET_DEFINITIONS ${definitions})
  set(pairs ${ARGN})
  while(pairs)
    list(POP_FRONT pairs output flags)
    separate_arguments(flags)
    get_filename_component(folder ${CMAKE_CURRENT_BINARY_DIR}/${output} DIRECTORY)
    file(MAKE_DIRECTORY ${folder})
    mlir_tablegen(${output} ${flags})
  endwhile()
  string(MAKE_C_IDENTIFIER ${definitions} name)
  add_custom_target(${name} DEPENDS ${TABLEGEN_OUTPUT})
  add_dependencies(dtensor-headers ${name})
endfunction()

# dtensor_library(<name> <sources>... [LINK <libraries>...])
function(dtensor_library name)
  cmake_parse_arguments(ARG "" "" "LINK" ${ARGN})
  add_library(${name} STATIC ${ARG_UNPARSED_ARGUMENTS})
  target_link_libraries(${name} PUBLIC ${ARG_LINK} MLIR LLVM)
  # The time goes into libMLIR and libLLVM, so more than -O1 only slows builds.
  target_compile_options(${name} PRIVATE $<$<CONFIG:Release>:-O1>)
  add_dependencies(${name} dtensor-headers)
endfunction()
