add_subdirectory(dtensor-opt)
add_subdirectory(plugin)
add_subdirectory(dtensor-run)
