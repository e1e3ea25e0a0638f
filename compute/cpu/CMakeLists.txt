# These checks force accumulators out of registers, and slow a product many times over. Every access
# to a tensor is still watched.
function(td_spare_inner_loops target)
  if(TENSORD_SANITIZE)
    target_compile_options(${target} PRIVATE -fno-sanitize-address-use-after-scope
      -fno-sanitize=bounds,object-size,pointer-overflow,null,alignment)
  endif()
  # Clang takes minutes to unroll instrumented loops, and a fuzzer's tensors are too small to gain.
  if(TENSORD_SANITIZE MATCHES fuzzer)
    target_compile_definitions(${target} PRIVATE TD_NO_UNROLLING)
  endif()
endfunction()

add_subdirectory(vector)
add_subdirectory(integer)
