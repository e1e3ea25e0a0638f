add_subdirectory(c)
add_subdirectory(cli)

add_executable(example-train examples/train.c)
target_link_libraries(example-train PRIVATE tensord::client)

add_executable(example-generate examples/generate.c)
target_link_libraries(example-generate PRIVATE tensord::client)
