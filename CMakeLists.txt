cmake_minimum_required(VERSION 3.25)
project(tensord VERSION 0.1.0 LANGUAGES C)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
option(TENSORD_WERROR "Treat warnings as errors" OFF)
option(TENSORD_TESTS "Build the C tests" OFF)
set(TENSORD_SANITIZE "" CACHE STRING "Sanitizers, such as address,undefined or thread")

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
# Assertions guard the engine's own invariants, and stay on in every build.
set(CMAKE_C_FLAGS_RELEASE "-O2")

include(GNUInstallDirs)
find_package(PkgConfig REQUIRED)
find_package(Threads REQUIRED)

include_directories(${PROJECT_SOURCE_DIR})
add_compile_definitions(_GNU_SOURCE TD_VERSION="${PROJECT_VERSION}")
add_compile_options(
  "$<$<COMPILE_LANGUAGE:C>:-Wall;-Wextra;-Wshadow;-Wvla;-Wstrict-prototypes;-Wmissing-prototypes>"
  "$<$<COMPILE_LANGUAGE:C>:-Wformat=2;-Wno-missing-field-initializers;-fno-math-errno>"
  "$<$<COMPILE_LANGUAGE:C>:-fno-semantic-interposition;-fstack-protector-strong>"
  "$<$<AND:$<COMPILE_LANGUAGE:C,CXX>,$<BOOL:${TENSORD_WERROR}>>:-Werror>")
if(TENSORD_SANITIZE)
  add_compile_options(
    "$<$<COMPILE_LANGUAGE:C,CXX>:-fsanitize=${TENSORD_SANITIZE};-fno-sanitize-recover=all>"
    "$<$<COMPILE_LANGUAGE:C,CXX>:-O1;-g1;-fno-omit-frame-pointer>")
  add_link_options(-fsanitize=${TENSORD_SANITIZE})
endif()

foreach(part protocol compute server client tests deploy)
  if(EXISTS ${PROJECT_SOURCE_DIR}/${part}/CMakeLists.txt AND (TENSORD_TESTS OR NOT part STREQUAL tests))
    add_subdirectory(${part})
  endif()
endforeach()
