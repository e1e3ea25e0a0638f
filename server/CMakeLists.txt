pkg_check_modules(UV REQUIRED IMPORTED_TARGET GLOBAL libuv)
pkg_check_modules(SERVER_TLS REQUIRED IMPORTED_TARGET GLOBAL openssl>=3)
pkg_check_modules(SERVER_JSON REQUIRED IMPORTED_TARGET GLOBAL jansson)

# An object library, because nothing refers by name to a file that only registers methods.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
list(FILTER sources EXCLUDE REGEX "/server/(main\\.c$|gloo/)")
add_library(td_server OBJECT ${sources})
target_link_libraries(td_server PUBLIC td_compute td_msgpack td_onnx td_safetensors
  PkgConfig::UV PkgConfig::SERVER_TLS PkgConfig::SERVER_JSON)

add_executable(tensord main.c)
target_link_libraries(tensord PRIVATE td_server td_compute)
# The CUDA module calls back into the engine.
set_target_properties(tensord PROPERTIES ENABLE_EXPORTS ON)
install(TARGETS tensord)

if(NOT CMAKE_CROSSCOMPILING)
  add_subdirectory(gloo)
endif()
