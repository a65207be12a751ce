/* binary_finder.h: finds the file of a profiled binary, and the debug file of a stripped binary. If the build
 * ID or code ID is known, only a file with that ID is accepted. */
#pragma once
#include "common/profile/archive_entry.h"
#include "common/profile/profile.h"
#include "exporter/elf/elf_file.h"
#include "exporter/lookup/debuginfod.h"

constexpr int BM_ROOTS_MAX = 64;

/* The locations that a command adds to the search. */
struct bm_roots {
	const char *items[BM_ROOTS_MAX]; /* sysroot directories, searched in order before the host's root */
	size_t count;
	struct bm_archives archives; /* searched after the host's files */
};

/* Appends directory, which must outlive roots. Returns false if roots has BM_ROOTS_MAX items. */
static inline bool bm_roots_add(struct bm_roots *roots, const char *directory)
{
	if (roots->count == BM_ROOTS_MAX)
		return false;
	roots->items[roots->count++] = directory;
	return true;
}

/* Initialize to zero, except for roots, needs_dwarf and debuginfod.logger, which receives all warnings. The
 * caller calls bm_debuginfod_free() when done. */
struct bm_binary_finder {
	struct bm_roots roots;
	bool needs_dwarf; /* A file with symbols but no debug information counts as stripped. */
	struct bm_debuginfod debuginfod;
};

/* Opens the most complete file for binary and attaches its debug files; the caller calls bm_elf_close(). On
 * failure returns -errno (-ENOENT: not found; -ESTALE: only another build was found) and leaves file
 * zeroed. The path of a file from a bucket is an s3:// address, which cannot be opened. */
[[nodiscard]] int bm_finder_open_binary(struct bm_binary_finder *finder, const struct bm_binary *binary,
					struct bm_elf *file, struct bm_error *err);

/* Like bm_finder_open_binary(), but attaches no debug files, and searches the archives first. Fails with
 * -ENOTUNIQ if binary has no code ID, and an archive has several builds with its build ID. */
[[nodiscard]] int bm_finder_open_build(struct bm_binary_finder *finder, const struct bm_binary *binary,
				       struct bm_elf *file, struct bm_error *err);

/* Sets file->debug if file is stripped, and file->supplement and file->package if finder->needs_dwarf, where
 * those files can be found. file owns them. Fails only with -ENOMEM. */
[[nodiscard]] int bm_finder_attach_debug_files(struct bm_binary_finder *finder, struct bm_elf *file,
					       struct bm_error *err);

/* Returns whether file is unlinked, as a download is, so that it cannot be opened by its path. */
bool bm_finder_is_unlinked(const struct bm_elf *file);
/* Returns the CRC-32 of the contents of file, as .gnu_debuglink holds it. */
uint32_t bm_finder_compute_crc(const struct bm_elf *file);
