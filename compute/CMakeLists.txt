# An object library, because nothing refers by name to a file that only registers ops or kernels.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
list(FILTER sources EXCLUDE REGEX "/compute/(cuda|cpu/vector|cpu/integer)/")
add_library(td_compute OBJECT ${sources})
target_link_libraries(td_compute PUBLIC td_protocol)

# Parts with dependencies or compiler flags of their own add themselves to td_compute.
file(GLOB parts CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(part ${parts})
  cmake_path(GET part PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()
