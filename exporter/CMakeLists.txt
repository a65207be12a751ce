# Only the header: the library is loaded at run time.
find_path(DEBUGINFOD_INCLUDE elfutils/debuginfod.h REQUIRED)
find_library(IBERTY iberty REQUIRED)
bm_library(exporter ${IBERTY} bm_common bm_proto PkgConfig::jansson PkgConfig::libdw PkgConfig::zlib PkgConfig::libzstd Zydis::Zydis m)
include(heatmap/page/embed.cmake)
bm_vectorize(heatmap/html_writer.c llvm/sample_profile.c)
