#include "aggregator/archive/entry_path.h"

#include "common/escape.h"
#include "common/profile/identity.h"
#include "common/util.h"

#include <inttypes.h>

const char *const bm_archive_kind_names[] = { "binary", "debug", "dwp" };

/* The index is has_symbols + 2 * has_dwarf. */
static const char *const section_names[] = { "stripped", "symbols", "dwarf", "full" };

const char *bm_archive_format_directory(const struct bm_build_id *build_id, char path[BM_ARCHIVE_PATH_SIZE])
{
	char key[BM_WINDOW_KEY_SIZE];

	bm_window_format_id_key(build_id, key);
	snprintf(path, BM_ARCHIVE_PATH_SIZE, BM_ARCHIVE_DIRECTORY "/%s/", *key ? key : BM_NO_BUILD_ID);
	return path;
}

const char *bm_archive_format_path(const struct bm_archive_entry *entry, char path[BM_ARCHIVE_PATH_SIZE])
{
	size_t length = strlen(bm_archive_format_directory(&entry->key.build_id, path));

	snprintf(path + length, BM_ARCHIVE_PATH_SIZE - length, "%s~%016" PRIx64 "~%s~%016" PRIx64 "/%s",
		 bm_archive_kind_names[entry->key.kind], entry->key.variant,
		 section_names[entry->has_symbols + 2 * entry->has_dwarf], entry->checksum, entry->name);
	bm_sanitize_file_name(path + strlen(path) - strlen(entry->name), false);
	return path;
}

/* Returns the index of name in names, or 0 if it is absent. */
static size_t find_name(const char *const *names, size_t count, const char *name)
{
	while (--count && strcmp(names[count], name) != 0)
		;
	return count;
}

bool bm_archive_parse_path(const char *path, struct bm_archive_entry *entry)
{
	char text[BM_ARCHIVE_PATH_SIZE], *remaining = text;
	const char *fields[6];

	snprintf(text, sizeof(text), "%s", path);
	for (size_t i = 0; i < BM_COUNT(fields); i++)
		fields[i] = strsep(&remaining, "/~");
	if (!remaining || !*remaining)
		return false;

	size_t sections = find_name(section_names, BM_COUNT(section_names), fields[4]);

	*entry = (struct bm_archive_entry){
		.key.kind = (enum bm_archive_kind)find_name(bm_archive_kind_names,
							    BM_COUNT(bm_archive_kind_names), fields[2]),
		.key.variant = strtoull(fields[3], nullptr, 16),
		.has_symbols = sections & 1,
		.has_dwarf = sections & 2,
		.checksum = strtoull(fields[5], nullptr, 16),
	};
	bm_build_id_parse(fields[1], strlen(fields[1]), &entry->key.build_id);
	snprintf(entry->name, sizeof(entry->name), "%s", remaining);
	/* The comparison rejects every invalid field. */
	return !strcmp(bm_archive_format_path(entry, text), path);
}
