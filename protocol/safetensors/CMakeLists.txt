pkg_check_modules(JANSSON REQUIRED IMPORTED_TARGET GLOBAL jansson)
add_library(td_safetensors STATIC json.c safetensors.c seal.c shards.c)
target_link_libraries(td_safetensors PUBLIC td_protocol PRIVATE PkgConfig::JANSSON)
