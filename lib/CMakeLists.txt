add_subdirectory(Sharding)
