find_program(PROTOC_C protoc-c REQUIRED)
foreach(schema branchmill pprof propeller store)
  add_custom_command(
    OUTPUT ${schema}.pb-c.c ${schema}.pb-c.h
    COMMAND ${PROTOC_C} -I${CMAKE_CURRENT_SOURCE_DIR} --c_out=. ${schema}.proto
    DEPENDS ${schema}.proto)
  list(APPEND generated ${schema}.pb-c.c)
endforeach()
add_library(bm_proto STATIC ${generated})
target_compile_options(bm_proto PRIVATE -w)
target_link_libraries(bm_proto PUBLIC PkgConfig::libprotobuf-c)
