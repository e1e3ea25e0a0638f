# The CMakeLists.txt of a project that uses the installed client.
cmake_minimum_required(VERSION 3.25)
project(consumer C)
find_package(tensord 0.1 REQUIRED)
add_executable(train train.c)
target_link_libraries(train PRIVATE tensord::client)
