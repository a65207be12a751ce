#include "aggregator/s3/window_listing.h"

#include "aggregator/s3/object_listing.h"

#include <stdio.h>
#include <xxhash.h>

struct listing_entry {
	uint64_t start, end, first_serial, last_serial;
	uint32_t size, source_index;
	bool is_partial, is_file;
};

struct bm_window_series {
	struct bm_window shared;
	BM_VEC(struct listing_entry) entries;
};

struct listing_parser {
	struct bm_window_listing *listing;
	const struct bm_window_filter *filter;
	uint32_t source_index;

	struct bm_window window; /* of the last key, if is_window */
	bool is_window;
};

static struct listing_entry make_entry(const struct bm_window *window)
{
	return (struct listing_entry){ window->start,	       window->end,
				       window->first_serial,   window->last_serial,
				       (uint32_t)window->size, window->source_index,
				       window->is_partial,     window->is_file };
}

static struct bm_window make_window(const struct bm_window_series *series, const struct listing_entry *entry)
{
	struct bm_window window = series->shared;

	window.start = entry->start;
	window.end = entry->end;
	window.first_serial = entry->first_serial;
	window.last_serial = entry->last_serial;
	window.size = entry->size;
	window.source_index = entry->source_index;
	window.is_partial = entry->is_partial;
	window.is_file = entry->is_file;
	return window;
}

/* Returns the series of window, or NULL if allocation fails. */
static struct bm_window_series *find_or_add_series(struct bm_window_listing *listing,
						   const struct bm_window *window)
{
	uint64_t hash =
		XXH3_64bits_withSeed(window->key, strlen(window->key), window->store_id ^ window->event_hash);

	hash = XXH3_64bits_withSeed(&window->labels, sizeof(window->labels), hash);
	for (uint64_t position; (position = bm_hash_map_get(&listing->series_indices, hash)); hash++)
		if (bm_window_is_same_series(&listing->series.items[position - 1].shared, window))
			return &listing->series.items[position - 1];
	if (!bm_vec_push(&listing->series, (struct bm_window_series){ .shared = *window }) ||
	    !bm_hash_map_put(&listing->series_indices, hash, listing->series.count))
		return nullptr;
	return &listing->series.items[listing->series.count - 1];
}

int bm_window_listing_add(struct bm_window_listing *listing, const struct bm_window *window,
			  struct bm_error *err)
{
	struct bm_window_series *series = find_or_add_series(listing, window);

	return series && bm_vec_push(&series->entries, make_entry(window)) ? 0 : bm_fail_memory(err);
}

static int add_window(void *context, const char *path, uint64_t size, struct bm_error *err)
{
	struct listing_parser *parser = context;
	struct bm_window *window = &parser->window;

	parser->is_window = bm_window_parse_path(path, window);
	window->size = size;
	window->source_index = parser->source_index;
	if (!parser->is_window || !bm_window_matches_filter(window, parser->filter))
		return 0;
	if (size > BM_S3_WINDOW_MAX)
		return bm_fail(err, -EFBIG, "%s is larger than 1 GiB", path);
	return bm_window_listing_add(parser->listing, window, err);
}

/* Formats the start-after path that skips the windows of key that end before since. */
static void format_start_after(const char *key, uint64_t since, char start_after[BM_WINDOW_PATH_SIZE])
{
	char time[BM_WINDOW_TIME_SIZE];

	snprintf(start_after, BM_WINDOW_PATH_SIZE, "%s/%s", key, bm_window_format_time(since, time));
}

int bm_window_listing_read(struct bm_window_listing *listing, struct bm_s3_client *client,
			   const struct bm_bucket *bucket, uint32_t source_index,
			   const struct bm_window_filter *filter, struct bm_error *err)
{
	struct listing_parser parser = { listing, filter, .source_index = source_index };
	char path_prefix[BM_WINDOW_KEY_SIZE + 1], start_after[BM_WINDOW_PATH_SIZE] = "";
	char token[BM_S3_TOKEN_MAX + 1] = "";

	snprintf(path_prefix, sizeof(path_prefix), "%s%s", filter->key,
		 *filter->key && !filter->is_key_prefix ? "/" : "");
	if (*filter->key && !filter->is_key_prefix && filter->since)
		format_start_after(filter->key, filter->since, start_after);
	for (;;) {
		char next_start_after[BM_WINDOW_PATH_SIZE] = "";
		const bm_bytes *page;

		parser.is_window = false;

		int rc = bm_s3_list_objects(client, path_prefix, start_after, token, &page, err)
				 ?: bm_s3_parse_listing(bucket, page, token, add_window, &parser, err);

		if (rc || !*token)
			return rc;
		/* Skip ahead, so that the old windows of each binary cost at most one page. */
		if (parser.is_window && parser.window.end < filter->since)
			format_start_after(parser.window.key, filter->since, next_start_after);
		if (strcmp(next_start_after, start_after) > 0) {
			memcpy(start_after, next_start_after, sizeof(start_after));
			*token = 0;
		}
	}
}

int bm_window_listing_finish(struct bm_window_listing *listing, const struct bm_window_filter *filter,
			     struct bm_error *err)
{
	bm_windows windows = {};
	int rc = 0;

	bm_vec_each(series, &listing->series) {
		windows.count = 0;
		bm_vec_each(entry, &series->entries)
			if (!bm_vec_push(&windows, make_window(series, entry)))
				rc = bm_fail_memory(err);
		bm_windows_select(&windows, filter);
		if (!rc)
			rc = bm_window_filter_check_unique(filter, listing->series.items->shared.key,
							   series->shared.key, err);
		series->entries.count = windows.count;
		listing->window_count += windows.count;
		for (size_t i = 0; i < windows.count; i++) {
			series->entries.items[i] = make_entry(&windows.items[i]);
			listing->total_bytes += windows.items[i].size;
		}
	}
	bm_vec_free(&windows);
	return rc;
}

bool bm_window_listing_get_next(struct bm_window_listing *listing, struct bm_window *window)
{
	for (; listing->next_series < listing->series.count; listing->next_series++) {
		const struct bm_window_series *series = &listing->series.items[listing->next_series];

		if (listing->next_entry < series->entries.count) {
			*window = make_window(series, &series->entries.items[listing->next_entry++]);
			return true;
		}
		listing->next_entry = 0;
	}
	return false;
}

void bm_window_listing_free(struct bm_window_listing *listing)
{
	bm_vec_each(series, &listing->series)
		bm_vec_free(&series->entries);
	bm_vec_free(&listing->series);
	bm_hash_map_free(&listing->series_indices);
}
