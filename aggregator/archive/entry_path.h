/* entry_path.h: the path of an archived file, which is the same in a store and in a bucket:
 *
 * archive/BUILD_ID/KIND~VARIANT~SECTIONS~CHECKSUM/NAME
 *
 * The path determines the contents, so writers need no lock, and no file is replaced by a different one. */
#pragma once
#include "aggregator/store/window_name.h"
#include "common/profile/archive_entry.h"

#define BM_ARCHIVE_DIRECTORY "archive"

/* The limit on a bucket's prefix reserves this size. */
constexpr size_t BM_ARCHIVE_PATH_SIZE = BM_WINDOW_PATH_SIZE;

extern const char *const bm_archive_kind_names[BM_ARCHIVE_KIND_COUNT];

/* Writes the directory of all entries with build_id to path, with a trailing slash. Returns path. */
const char *bm_archive_format_directory(const struct bm_build_id *build_id, char path[BM_ARCHIVE_PATH_SIZE]);
/* Writes the path of entry, relative to its store or prefix, to path. Returns path. */
const char *bm_archive_format_path(const struct bm_archive_entry *entry, char path[BM_ARCHIVE_PATH_SIZE]);
/* Parses path into all fields of *entry but the size. Returns false unless bm_archive_format_path() would
 * give exactly path. */
[[nodiscard]] bool bm_archive_parse_path(const char *path, struct bm_archive_entry *entry);
