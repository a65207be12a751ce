/* archive_contents.h: determines which files to archive for a binary, and their keys. */
#pragma once
#include "common/profile/archive_entry.h"
#include "exporter/lookup/binary_finder.h"

/* Receives a file to archive. entry has all fields but the size and the checksum. Both are valid during the
 * call. Returns 0 or -errno. */
typedef int bm_archive_file_fn(void *context, const struct bm_elf *file, const struct bm_archive_entry *entry,
			       struct bm_error *err);

/* Calls visit with context for the binary, debug file or .dwp package at path, and for each of its debug
 * files that is found under roots or on the host. Debug files come first, so that a reader that finds a
 * binary finds them too. Missing ones are reported to logger. Returns 0, the first error of visit, or
 * -errno. */
[[nodiscard]] int bm_archive_visit_files(const char *path, const struct bm_roots *roots,
					 const struct bm_logger *logger, bm_archive_file_fn *visit,
					 void *context, struct bm_error *err);
