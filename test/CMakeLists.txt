configure_file(lit.site.cfg.py.in lit.site.cfg.py @ONLY)

set(DTENSOR_LIT ${PROJECT_SOURCE_DIR}/.venv/bin/lit CACHE FILEPATH "The lit program")
add_custom_target(check-dtensor-lit
  COMMAND ${DTENSOR_LIT} -sv ${CMAKE_CURRENT_BINARY_DIR}
  DEPENDS dtensor-compile dtensor-fuzz dtensor-fuzz-readers dtensor-opt dtensor-run CudaDouble DTensorPlugin
  USES_TERMINAL)
add_subdirectory(AllocationCounter)
add_subdirectory(CudaDouble)
add_subdirectory(fuzz)
add_subdirectory(gpu-bundle)
add_subdirectory(unit)
