/* binary_listing.h: lists the binaries that have windows in a store. */
#pragma once
#include "aggregator/store/snapshot.h"

#define BM_LISTING_TIME_SIZE sizeof("2027-01-31T14:00:00Z")

struct bm_listing_entry {
	const struct bm_window *windows; /* Sorted by host, then by service. */
	size_t window_count;
	uint64_t start, end, bytes;
	char *path; /* Escaped with bm_escape_text(); empty if no window header is readable. */
};

struct bm_binary_listing {
	struct bm_store_snapshot snapshot;
	BM_VEC(struct bm_listing_entry) entries; /* Sorted by size, descending. */
};

/* Lists the binaries whose windows in store_directory match filter. Returns 0 or -errno; close listing only
 * after success. */
[[nodiscard]] int bm_listing_open(struct bm_binary_listing *listing, const char *store_directory,
				  const struct bm_window_filter *filter, struct bm_error *err);
/* Frees the entries and releases the store lock. */
void bm_listing_close(struct bm_binary_listing *listing);

/* Returns a profile with the binaries of window and no counts, which the caller frees, or NULL on failure.
 * The time does not depend on the window's size. */
struct bm_profile *bm_listing_read_header(const char *store_directory, const struct bm_window *window);

/* Returns the hexadecimal build ID of entry, or "" if it has none. */
const char *bm_listing_get_build_id(const struct bm_listing_entry *entry);
/* Returns whether the window at index is the first of entry with its labels. */
bool bm_listing_has_new_labels(const struct bm_listing_entry *entry, size_t index);
/* Formats the Unix time as ISO 8601 in text, and returns text. */
const char *bm_listing_format_time(uint64_t time, char text[BM_LISTING_TIME_SIZE]);
