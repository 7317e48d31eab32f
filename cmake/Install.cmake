# What `cmake --install` writes. The tree may be moved, and has four components:
#
#   Runtime      libDTensorRuntime.so and the three libraries that it loads, which need no LLVM
#   Python       the extension module, if Python's headers were found
#   Tools        the three tools
#   Development  the plugin, headers, TableGen files, libraries and CMake package

include(CMakePackageConfigHelpers)

set(tools dtensor-compile dtensor-opt dtensor-run)
get_property(libraries GLOBAL PROPERTY DTENSOR_LIBRARIES)
add_custom_target(dtensor-tools DEPENDS ${tools} DTensorRuntime DTensorCub DTensorCudnn DTensorCutlass)

set_property(TARGET ${tools} DTensorPlugin PROPERTY
  INSTALL_RPATH $ORIGIN/../lib ${LLVM_LIBRARY_DIR})
foreach(target ${libraries} DTensorRuntime DTensorPlugin)
  string(REGEX REPLACE "^DTensor" "" name ${target})
  set_property(TARGET ${target} PROPERTY EXPORT_NAME ${name})
endforeach()

# The runtime is exported by itself, so that its users need not have MLIR.
install(TARGETS DTensorRuntime EXPORT DTensorRuntimeTargets COMPONENT Runtime
  INCLUDES DESTINATION include)
install(TARGETS DTensorCub DTensorCudnn DTensorCutlass DESTINATION lib COMPONENT Runtime)
install(DIRECTORY ${DTENSOR_CUDNN_FRONTEND_DIR}/../licenses/ OPTIONAL
  DESTINATION share/licenses/cudnn-frontend COMPONENT Runtime)
install(DIRECTORY ${DTENSOR_CUTLASS_DIR}/../licenses/ OPTIONAL
  DESTINATION share/licenses/cutlass COMPONENT Runtime)
# The toolkit has CUB's licence only at the top of its headers.
install(FILES ${DTENSOR_CUDA_ROOT}/include/cccl/cub/device/device_radix_sort.cuh OPTIONAL
  DESTINATION share/licenses/cub COMPONENT Runtime)
if(TARGET DTensorPython)
  add_dependencies(dtensor-tools DTensorPython)
  install(TARGETS DTensorPython DESTINATION lib COMPONENT Python)
endif()
install(TARGETS ${tools} EXPORT DTensorToolsTargets COMPONENT Tools)
install(TARGETS ${libraries} DTensorPlugin dtensor-cuda-headers
  EXPORT DTensorCompilerTargets COMPONENT Development INCLUDES DESTINATION include)
install(DIRECTORY include/dtensor DESTINATION include COMPONENT Development
  PATTERN CMakeLists.txt EXCLUDE)
install(DIRECTORY ${PROJECT_BINARY_DIR}/include/dtensor DESTINATION include COMPONENT Development
  FILES_MATCHING PATTERN *.inc PATTERN CMakeFiles EXCLUDE)

set(package lib/cmake/DTensor)
foreach(part Runtime Tools Compiler)
  install(EXPORT DTensor${part}Targets NAMESPACE DTensor::
    DESTINATION ${package} COMPONENT Development)
endforeach()
configure_package_config_file(cmake/DTensorConfig.cmake.in package/DTensorConfig.cmake
  INSTALL_DESTINATION ${package})
write_basic_package_version_file(package/DTensorConfigVersion.cmake
  COMPATIBILITY SameMinorVersion)
install(DIRECTORY ${PROJECT_BINARY_DIR}/package/ DESTINATION ${package} COMPONENT Development)
