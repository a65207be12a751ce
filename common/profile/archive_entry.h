/* archive_entry.h: the files of an archive, and the interface through which the exporter reads them. An
 * archive keeps binaries and debug files beside a store or in a bucket; aggregator/archive/ implements it. */
#pragma once
#include "common/build_id.h"
#include "common/error.h"
#include "common/vec.h"

#include <limits.h>

constexpr size_t BM_ARCHIVE_NAME_SIZE = 128;

enum bm_archive_kind {
	BM_ARCHIVE_BINARY,
	BM_ARCHIVE_DEBUG,   /* a separate debug file, or dwz's supplementary file */
	BM_ARCHIVE_PACKAGE, /* a .dwp file */
	BM_ARCHIVE_KIND_COUNT,
};

struct bm_archive_key {
	enum bm_archive_kind kind;
	struct bm_build_id build_id;
	/* Distinguishes the files with one build ID or with none. For a binary and its package, it is the
	 * code ID. For a debug file, it is bm_code_id_hash_layout() or, without a build ID, the CRC-32 that
	 * .gnu_debuglink holds. 0 means unknown. */
	uint64_t variant;
};

struct bm_archive_entry {
	struct bm_archive_key key;
	bool has_symbols, has_dwarf;
	uint64_t size, checksum; /* of the contents; the checksum is XXH3 */
	char name[BM_ARCHIVE_NAME_SIZE];
};

typedef BM_VEC(struct bm_archive_entry) bm_archive_entries;

/* An archived file that can be opened. */
struct bm_archive_file {
	char path[PATH_MAX]; /* a path or, for a download, an s3:// address */
	int download_fd;     /* an unlinked copy, which the caller closes; -1 if path is local */
};

/* The archives that a command searches. A zeroed struct has none. The functions are thread-safe, and return 0
 * or -errno. */
struct bm_archives {
	const char *const *locations; /* s3:// addresses and paths; one without an archive has no entries */
	size_t count;
	const void *context; /* of the functions */
	/* Appends the entries of location with the kind and the build ID of key, and with a variant that does
	 * not conflict with that of key. */
	int (*list_entries)(const void *context, const char *location, const struct bm_archive_key *key,
			    bm_archive_entries *entries, struct bm_error *err);
	/* Fills file for entry, which is in location. A download has the size and checksum of entry. */
	int (*fetch_file)(const void *context, const char *location, const struct bm_archive_entry *entry,
			  struct bm_archive_file *file, struct bm_error *err);
};
