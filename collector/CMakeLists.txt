pkg_check_modules(liburing REQUIRED IMPORTED_TARGET GLOBAL liburing)
bm_library(collector bm_common bm_bpf PkgConfig::liburing Zydis::Zydis)
