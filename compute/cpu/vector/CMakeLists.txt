# Compiles every file here and below once for each instruction set of compute/cpu/isa.h.
option(TENSORD_PORTABLE_AVX512 "For tests: build the 16-lane variant from AVX2 instructions" OFF)

# Instrumented, the convolutions take minutes to compile if unrolled, and the GEMM to run below -O2.
if(TENSORD_SANITIZE AND NOT TENSORD_SANITIZE MATCHES fuzzer)
  set_source_files_properties(vision/depthwise.c vision/winograd.c
                              PROPERTIES COMPILE_DEFINITIONS TD_NO_UNROLLING)
  set_source_files_properties(gemm32.c gemm64.c PROPERTIES COMPILE_OPTIONS -O2)
endif()

# What these round to bytes must be the same on every processor.
set_source_files_properties(integer_finish.c quantize.c PROPERTIES COMPILE_OPTIONS -ffp-contract=off)

function(td_add_variant isa lanes)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
  if(NOT sources)
    return()
  endif()
  add_library(td_vector_${isa} STATIC ${sources})
  target_compile_definitions(td_vector_${isa} PRIVATE TD_ISA=${isa} TD_LANES=${lanes})
  target_compile_options(td_vector_${isa} PRIVATE -ffp-contract=fast -fno-stack-protector ${ARGN})
  td_spare_inner_loops(td_vector_${isa})
  target_link_libraries(td_vector_${isa} PUBLIC td_protocol)
  target_link_libraries(td_compute PUBLIC td_vector_${isa})
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  td_add_variant(baseline 4)
  td_add_variant(avx2 8 -mavx2 -mfma -mf16c)
  if(TENSORD_PORTABLE_AVX512)
    td_add_variant(avx512 16 -mavx2 -mfma -mf16c -Wno-psabi)
    target_compile_definitions(td_compute PRIVATE TD_PORTABLE_AVX512)
  else()
    td_add_variant(avx512 16 -mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma -mf16c)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  td_add_variant(neon 4)
else()
  td_add_variant(baseline 4)
endif()
