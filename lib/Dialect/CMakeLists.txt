add_subdirectory(Collective/IR)
add_subdirectory(Compute/IR)
add_subdirectory(DTensor/IR)
add_subdirectory(DTensor/Transforms)
