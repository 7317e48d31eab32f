add_executable(dtensor-opt dtensor-opt.cpp)
target_link_libraries(dtensor-opt PRIVATE DTensorInitAll DTensorToolSupport)
