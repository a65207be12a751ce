/* targets.h: a fuzz target for each parser. seeds.py generates valid inputs for each of them. */
#pragma once
#include <stdint.h>
#include <stdio.h>

/* Parses the size bytes at data, and aborts if an invariant is violated. Returns whether the parser accepted
 * them. */
typedef bool fuzz_target(const uint8_t *data, size_t size);

/* recording_targets.c */
fuzz_target fuzz_input_file, fuzz_spe_trace, fuzz_ring, fuzz_bmprof;
/* store_targets.c */
fuzz_target fuzz_manifest, fuzz_window_names, fuzz_http_query, fuzz_archive_path;
/* s3_target.c */
fuzz_target fuzz_s3_listing;
/* binary_targets.c */
fuzz_target fuzz_bat, fuzz_block_map, fuzz_eh_frame, fuzz_plt, fuzz_go_table, fuzz_mapping;
/* dwarf_targets.c */
fuzz_target fuzz_dwarf, fuzz_line_table;
/* probe_target.c */
fuzz_target fuzz_pseudo_probes;
/* bolt_log_target.c */
fuzz_target fuzz_bolt_log;
/* unwind_target.c */
fuzz_target fuzz_unwind_table;
/* xsave_target.c */
fuzz_target fuzz_xsave;

/* Returns the target whose name is the first length bytes of name, or NULL. */
fuzz_target *find_fuzz_target(const char *name, size_t length);

/* Prints the violated condition and its source location, and aborts. */
[[noreturn]] void fail_check(const char *file, int line, const char *condition);
/* Aborts unless the condition is true. Unlike assert(), it is also evaluated with NDEBUG. */
#define FUZZ_CHECK(...) ((__VA_ARGS__) ? (void)0 : fail_check(__FILE__, __LINE__, #__VA_ARGS__))

#define TEMPORARY_DIRECTORY_TEMPLATE "/dev/shm/bm-fuzz-XXXXXX"
constexpr size_t TEMPORARY_PATH_SIZE = 64;

/* Creates an anonymous file for writing, and sets path to a name that is valid until it is closed. */
FILE *create_memory_file(char path[TEMPORARY_PATH_SIZE]);
/* Creates the file name in directory for writing, and sets path to its path. */
FILE *create_file(const char *directory, const char *name, char path[TEMPORARY_PATH_SIZE]);
/* Returns a NUL-terminated copy of the size bytes at data, which the caller frees. */
char *copy_as_string(const uint8_t *data, size_t size);
