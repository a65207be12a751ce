#include "server/http/binary_listing.h"

#include "aggregator/bmprof/reader.h"
#include "common/escape.h"

#include <limits.h>

static constexpr int HEADER_READS_MAX = 3; /* Windows tried for the path of a binary. */

struct bm_profile *bm_listing_read_header(const char *store_directory, const struct bm_window *window)
{
	char path[PATH_MAX], name[BM_WINDOW_PATH_SIZE];
	struct bm_profile *header;
	struct bm_error ignored;

	snprintf(path, sizeof(path), "%s/%s", store_directory, bm_window_format_path(window, name));
	return bm_bmprof_read_header(path, &header, &ignored) ? nullptr : header;
}

/* Returns the escaped path of the binary in window, which the caller frees, or NULL on failure. */
static char *read_binary_path(const char *store_directory, const struct bm_window *window)
{
	struct bm_profile *header = bm_listing_read_header(store_directory, window);
	char path[PATH_MAX];

	if (!header)
		return nullptr;
	snprintf(path, sizeof(path), "%s", header->binaries.count > 1 ? header->binaries.items[1].path : "");
	bm_profile_free(header);
	return bm_escape_text(path);
}

static int compare_by_key_and_labels(const void *left, const void *right)
{
	const struct bm_window *a = left, *b = right;

	return strcmp(a->key, b->key) ?: bm_labels_compare(&a->labels, &b->labels) ?: bm_compare_u64(b->end, a->end);
}

static int compare_by_size(const void *left, const void *right)
{
	const struct bm_listing_entry *a = left, *b = right;

	return bm_compare_u64(b->bytes, a->bytes) ?: strcmp(a->windows->key, b->windows->key);
}

int bm_listing_open(struct bm_binary_listing *listing, const char *store_directory,
		    const struct bm_window_filter *filter, struct bm_error *err)
{
	bm_windows *windows = &listing->snapshot.windows;

	*listing = (struct bm_binary_listing){};

	int rc = bm_store_snapshot_open(&listing->snapshot, store_directory, filter, true, err);

	bm_vec_sort(windows, compare_by_key_and_labels);
	for (size_t index = 0; !rc && index < windows->count;) {
		const struct bm_window *window = &windows->items[index];
		struct bm_listing_entry entry = { .windows = window, .start = window->start };

		for (; index < windows->count && !strcmp(window->key, entry.windows->key);
		     index++, window++) {
			entry.window_count++;
			entry.start = MIN(entry.start, window->start);
			entry.end = MAX(entry.end, window->end);
			entry.bytes += window->size;
		}
		if (!strcmp(entry.windows->key, BM_WINDOW_REST))
			continue;
		for (size_t i = 0; !entry.path && i < MIN(entry.window_count, HEADER_READS_MAX); i++)
			entry.path = read_binary_path(store_directory, &entry.windows[i]);
		entry.path = entry.path ?: strdup("");
		if (!entry.path || !bm_vec_push(&listing->entries, entry)) {
			free(entry.path);
			rc = bm_fail_memory(err);
		}
	}
	bm_vec_sort(&listing->entries, compare_by_size);
	if (rc)
		bm_listing_close(listing);
	return rc;
}

void bm_listing_close(struct bm_binary_listing *listing)
{
	bm_vec_each(entry, &listing->entries)
		free(entry->path);
	bm_vec_free(&listing->entries);
	bm_store_snapshot_close(&listing->snapshot);
}

const char *bm_listing_get_build_id(const struct bm_listing_entry *entry)
{
	return *entry->windows->key == 'x' ? "" : entry->windows->key;
}

bool bm_listing_has_new_labels(const struct bm_listing_entry *entry, size_t index)
{
	return !index || bm_labels_compare(&entry->windows[index - 1].labels, &entry->windows[index].labels);
}

const char *bm_listing_format_time(uint64_t time, char text[BM_LISTING_TIME_SIZE])
{
	struct tm fields;

	strftime(text, BM_LISTING_TIME_SIZE, "%FT%TZ", gmtime_r(&(time_t){ (time_t)time }, &fields));
	return text;
}
