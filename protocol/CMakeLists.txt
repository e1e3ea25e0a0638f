# The vocabulary as plain data. Each encoding is a library of its own, in a folder below.
pkg_check_modules(XXHASH REQUIRED IMPORTED_TARGET GLOBAL libxxhash)
file(GLOB sources CONFIGURE_DEPENDS *.c base/*.c)
add_library(td_protocol STATIC ${sources})
target_link_libraries(td_protocol PUBLIC PkgConfig::XXHASH Threads::Threads m)

file(GLOB encodings CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(encoding ${encodings})
  cmake_path(GET encoding PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()
