pkg_check_modules(PROTOBUF_C REQUIRED IMPORTED_TARGET GLOBAL libprotobuf-c)
find_program(PROTOC_C protoc-c REQUIRED)

add_custom_command(
  OUTPUT schema.pb-c.c schema.pb-c.h
  COMMAND ${PROTOC_C} -I${CMAKE_CURRENT_SOURCE_DIR} --c_out=. schema.proto
  DEPENDS schema.proto)

file(GLOB sources CONFIGURE_DEPENDS *.c marks/*.c)
add_library(td_onnx STATIC ${sources} schema.pb-c.c schema.pb-c.h)
target_include_directories(td_onnx SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(td_onnx PUBLIC td_protocol PRIVATE PkgConfig::PROTOBUF_C)
