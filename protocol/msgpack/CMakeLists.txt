# Not through pkg-config: the .pc file of msgpack-c 6.0.1 names a relative include folder. The
# library was renamed in version 6.
find_path(MSGPACK_INCLUDE_DIR msgpack/pack.h REQUIRED)
find_library(MSGPACK_LIBRARY NAMES msgpack-c msgpackc REQUIRED)
add_library(msgpack-c UNKNOWN IMPORTED GLOBAL)
set_target_properties(msgpack-c PROPERTIES
  IMPORTED_LOCATION ${MSGPACK_LIBRARY} INTERFACE_INCLUDE_DIRECTORIES ${MSGPACK_INCLUDE_DIR})

file(GLOB sources CONFIGURE_DEPENDS *.c)
add_library(td_msgpack STATIC ${sources})
target_link_libraries(td_msgpack PUBLIC td_protocol PRIVATE msgpack-c)
