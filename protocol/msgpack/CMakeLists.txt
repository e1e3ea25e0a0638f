pkg_search_module(MSGPACK REQUIRED IMPORTED_TARGET GLOBAL msgpack-c msgpack)
file(GLOB sources CONFIGURE_DEPENDS *.c)
add_library(td_msgpack STATIC ${sources})
target_link_libraries(td_msgpack PUBLIC td_protocol PRIVATE PkgConfig::MSGPACK)
