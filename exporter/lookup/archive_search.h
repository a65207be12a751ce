/* archive_search.h: opens the best file for a key in a set of archives. Private to binary_finder.c. */
#pragma once
#include "common/profile/archive_entry.h"
#include "exporter/elf/elf_file.h"

struct bm_archive_query {
	struct bm_archive_key key;
	bool prefers_dwarf;  /* Files with debug information are preferred, instead of those with symbols. */
	bool needs_sections; /* Only preferred files are accepted. */
	/* Opens path and verifies its IDs. Returns 0 or -errno; file is closed by the caller in both cases.
	 */
	int (*open_file)(const void *context, const char *path, struct bm_elf *file, struct bm_error *err);
	const void *context;
	const struct bm_logger *logger;
};

/* Opens the most complete file in archives that matches query; the caller calls bm_elf_close(). An archive or
 * a file that cannot be read is skipped with a warning. On failure leaves file zeroed and returns -ENOENT,
 * without a message; -ENOTUNIQ if the key has no variant and matches several binaries; or -ENOMEM. */
[[nodiscard]] int bm_archives_open_file(const struct bm_archives *archives,
					const struct bm_archive_query *query, struct bm_elf *file,
					struct bm_error *err);
