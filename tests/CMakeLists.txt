pkg_check_modules(CRITERION REQUIRED IMPORTED_TARGET GLOBAL criterion)

# Builds the C files of the calling folder into the Criterion program test-NAME.
function(td_add_tests name)
  file(GLOB sources CONFIGURE_DEPENDS *.c)
  add_executable(test-${name} ${sources})
  target_link_libraries(test-${name} PRIVATE PkgConfig::CRITERION ${ARGN})
  if(TENSORD_SANITIZE MATCHES thread)
    target_sources(test-${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests/unit/arena_address.c)
  endif()
  # Criterion's own macros pass empty formats and declare their functions late.
  target_compile_options(test-${name} PRIVATE
    -Wno-missing-prototypes -Wno-format-zero-length -Wno-format-nonliteral -Wno-shadow)
endfunction()

file(GLOB suites CONFIGURE_DEPENDS */CMakeLists.txt unit/*/CMakeLists.txt)
foreach(suite ${suites})
  cmake_path(GET suite PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()
