add_subdirectory(dtensor-opt)
add_subdirectory(plugin)
