add_subdirectory(dtensor-compile)
add_subdirectory(dtensor-opt)
add_subdirectory(plugin)
add_subdirectory(dtensor-run)
