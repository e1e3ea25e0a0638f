add_subdirectory(vector)
