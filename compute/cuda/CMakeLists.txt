# The GPU back end: a module that the server loads, so that it needs no CUDA library to start.
option(TENSORD_CUDA "Build the GPU module if the CUDA toolkit is found" ON)
if(TENSORD_CUDA AND NOT TENSORD_SANITIZE)
  find_package(CUDAToolkit 13 QUIET GLOBAL)
endif()
if(NOT TARGET CUDA::cublas)
  message(STATUS "No GPU module: it needs the CUDA 13 toolkit, TENSORD_CUDA and no sanitizer")
  return()
endif()

set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE} CACHE FILEPATH "nvcc")
set(CMAKE_CUDA_ARCHITECTURES "80-real;90" CACHE STRING "GPUs to compile for")
enable_language(CUDA)

# The host's half is C, and is linked into the tests' stand-in too.
file(GLOB host_sources CONFIGURE_DEPENDS *.c kernels/*.c)
add_library(td_cuda_host OBJECT ${host_sources})
target_include_directories(td_cuda_host SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})

# Only the header: the library is loaded when a GPU first joins a group.
find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
if(NCCL_INCLUDE_DIR)
  file(GLOB nccl_sources CONFIGURE_DEPENDS nccl/*.c)
  target_sources(td_cuda_host PRIVATE ${nccl_sources})
  target_include_directories(td_cuda_host SYSTEM PUBLIC ${NCCL_INCLUDE_DIR})
else()
  message(STATUS "No groups of GPUs: they need nccl.h")
endif()

file(GLOB kernels CONFIGURE_DEPENDS kernels/device/*.cu)
add_library(tensord-cuda MODULE ${kernels})
target_link_libraries(tensord-cuda PRIVATE td_cuda_host CUDA::cudart CUDA::cublas)
target_compile_options(tensord-cuda PRIVATE
  "$<$<AND:$<COMPILE_LANGUAGE:CUDA>,$<BOOL:${TENSORD_WERROR}>>:-Werror=all-warnings>")
set_target_properties(tensord-cuda PROPERTIES
  PREFIX "" CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Shared INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS tensord-cuda LIBRARY DESTINATION lib/tensord)
