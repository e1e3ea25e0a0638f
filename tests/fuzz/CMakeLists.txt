# tests/fuzz/run links these with libFuzzer. Other builds only compile them, so that they stay sound.
function(td_add_fuzzer name)
  if(TENSORD_SANITIZE MATCHES fuzzer)
    add_executable(fuzz-${name} ${name}.c)
    target_link_options(fuzz-${name} PRIVATE -fsanitize=fuzzer)
  else()
    add_library(fuzz-${name} OBJECT ${name}.c)
  endif()
  target_link_libraries(fuzz-${name} PRIVATE ${ARGN})
endfunction()

td_add_fuzzer(scanner td_msgpack msgpack-c)
td_add_fuzzer(requests td_server td_compute)
target_sources(fuzz-requests PRIVATE mutator.c ../unit/server/harness.c)
td_add_fuzzer(onnx td_onnx td_compute)
td_add_fuzzer(safetensors td_safetensors)
td_add_fuzzer(npy td_npy)

# Unrolled and then instrumented, a vector file takes clang minutes to optimise, and its branches
# tell a fuzzer nothing. The sanitizers still watch it.
if(TENSORD_SANITIZE MATCHES fuzzer)
  get_property(variants DIRECTORY ${PROJECT_SOURCE_DIR}/compute/cpu/vector PROPERTY BUILDSYSTEM_TARGETS)
  foreach(variant ${variants})
    target_compile_options(${variant} PRIVATE -g0 -O0 -fno-sanitize=fuzzer-no-link)
  endforeach()
endif()
