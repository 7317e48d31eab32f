add_library(DTensorPlugin SHARED Plugin.cpp)
target_link_libraries(DTensorPlugin PRIVATE DTensorInitAll)
target_compile_definitions(DTensorPlugin PRIVATE DTENSOR_VERSION="${PROJECT_VERSION}")
