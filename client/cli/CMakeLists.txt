file(GLOB sources CONFIGURE_DEPENDS *.c)
add_executable(tensorctl ${sources})
target_link_libraries(tensorctl PRIVATE td_client td_npy td_onnx td_safetensors PkgConfig::JANSSON)
install(TARGETS tensorctl)
