pkg_check_modules(cmocka REQUIRED IMPORTED_TARGET cmocka)

file(GLOB_RECURSE unit_sources CONFIGURE_DEPENDS unit/*_test.c)
foreach(source ${unit_sources})
  cmake_path(GET source STEM name)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE bm_server bm_collector bm_common PkgConfig::cmocka)
  add_test(NAME ${name} COMMAND ${name} WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
  set_tests_properties(${name} PROPERTIES LABELS unit TIMEOUT 120)
endforeach()

file(GLOB fuzz_sources CONFIGURE_DEPENDS fuzz/*.c)
list(FILTER fuzz_sources EXCLUDE REGEX "/fuzzer\\.c$")
add_library(fuzz_targets STATIC ${fuzz_sources})
target_link_libraries(fuzz_targets PUBLIC bm_server bm_collector)
target_link_libraries(fuzz_regression_test PRIVATE fuzz_targets)

# branchmill with an allocator that fails on request.
add_executable(branchmill_failing_allocator allocation/failing_allocator.c $<TARGET_OBJECTS:branchmill>)
target_link_libraries(branchmill_failing_allocator PRIVATE bm_server bm_collector)
foreach(function malloc calloc realloc reallocarray aligned_alloc strdup strndup open_memstream asprintf)
  target_link_options(branchmill_failing_allocator PRIVATE LINKER:--wrap=${function})
endforeach()

if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  add_library(oracle STATIC oracle/replay.c oracle/shadow_stack.c oracle/tracee.c)
  target_link_libraries(oracle PUBLIC bm_collector bm_common PkgConfig::jansson Zydis::Zydis)
  foreach(name stack_oracle walk_oracle)
    add_executable(${name} oracle/${name}.c)
    target_link_libraries(${name} PRIVATE oracle)
  endforeach()
endif()

# Without libFuzzer it is only compiled, for the warnings and the linter.
if(BM_SANITIZE MATCHES fuzzer)
  add_executable(fuzzer fuzz/fuzzer.c)
  target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
else()
  add_library(fuzzer OBJECT fuzz/fuzzer.c)
endif()
target_link_libraries(fuzzer PRIVATE fuzz_targets)

# Debian's pytest belongs to Debian's interpreter, which need not be the first on PATH.
find_program(BM_PYTHON python3 HINTS /usr/bin REQUIRED)

set(environment BRANCHMILL=$<TARGET_FILE:branchmill>)
if(CMAKE_CROSSCOMPILING_EMULATOR)
  list(JOIN CMAKE_CROSSCOMPILING_EMULATOR " " emulator)
  file(GENERATE OUTPUT branchmill CONTENT "#!/bin/sh\nexec ${emulator} -0 \"$0\" $<TARGET_FILE:branchmill> \"$@\"\n"
       FILE_PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)
  set(environment BRANCHMILL=${CMAKE_CURRENT_BINARY_DIR}/branchmill BRANCHMILL_EMULATED=1)
endif()

# PYTEST_ADDOPTS selects among these. `ctest -V` shows each skip with its reason.
add_test(NAME e2e COMMAND ${BM_PYTHON} -B -m pytest -q -rfEs -p no:cacheprovider -n auto --dist loadfile
                          ${CMAKE_CURRENT_SOURCE_DIR}/e2e)
set_tests_properties(e2e PROPERTIES LABELS e2e TIMEOUT 1800 ENVIRONMENT "${environment}")
