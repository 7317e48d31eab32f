add_library(AllocationCounter MODULE AllocationCounter.cpp)
target_link_libraries(AllocationCounter PRIVATE ${CMAKE_DL_LIBS})
