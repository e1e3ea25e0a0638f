pkg_check_modules(CRITERION REQUIRED IMPORTED_TARGET GLOBAL criterion)

# Builds the C files of the calling folder into the Criterion program test-NAME.
function(td_add_tests name)
  file(GLOB sources CONFIGURE_DEPENDS *.c)
  add_executable(test-${name} ${sources})
  target_link_libraries(test-${name} PRIVATE PkgConfig::CRITERION ${ARGN})
  # Criterion's own macros pass empty formats and declare their functions late.
  target_compile_options(test-${name} PRIVATE
    -Wno-missing-prototypes -Wno-format-zero-length -Wno-format-nonliteral -Wno-shadow)
endfunction()

file(GLOB suites CONFIGURE_DEPENDS */CMakeLists.txt unit/*/CMakeLists.txt)
foreach(suite ${suites})
  cmake_path(GET suite PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()
