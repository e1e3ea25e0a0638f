# The CUDA module's own sources, built against a stand-in for the runtime and cuBLAS that runs on
# the host. It needs the toolkit's headers, and no GPU.
if(NOT TARGET td_cuda_host)
  return()
endif()
enable_language(CXX)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_FLAGS_RELEASE "-O2")
add_compile_options(
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers;-fno-strict-aliasing>")

file(GLOB sources CONFIGURE_DEPENDS standin/*.cc)
if(NOT NCCL_INCLUDE_DIR)
  list(FILTER sources EXCLUDE REGEX "nccl[.]cc$")
endif()
add_library(td_standin OBJECT ${sources})
target_include_directories(td_standin SYSTEM PUBLIC
  $<TARGET_PROPERTY:td_cuda_host,INTERFACE_INCLUDE_DIRECTORIES>)

# One unit for all kernels, since most of the time goes into the headers. A misaligned access, which
# a GPU does not survive, traps here too.
file(GLOB kernels CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/compute/cuda/kernels/device/*.cu)
list(TRANSFORM kernels REPLACE "(.+)" "#include \"\\1\"\n")
string(JOIN "" unit "#include \"tests/gpu/standin/language.h\"\n" ${kernels})
file(CONFIGURE OUTPUT kernels.cc CONTENT "${unit}")
set(checks -fsanitize=alignment -fsanitize-undefined-trap-on-error)

add_library(tensord-cuda-standin MODULE ${CMAKE_CURRENT_BINARY_DIR}/kernels.cc)
target_compile_options(tensord-cuda-standin PRIVATE -O1 ${checks})
target_link_libraries(tensord-cuda-standin PRIVATE td_standin td_cuda_host)
# Under this name, the module finds itself when it loads NCCL.
target_link_options(tensord-cuda-standin PRIVATE LINKER:-soname,libnccl.so.2)
set_target_properties(tensord-cuda-standin PROPERTIES PREFIX "")

add_executable(standin-misuse misuse.cc ${PROJECT_SOURCE_DIR}/compute/runtime/fiber.c)
target_compile_options(standin-misuse PRIVATE ${checks})
target_link_libraries(standin-misuse PRIVATE td_standin Threads::Threads)
