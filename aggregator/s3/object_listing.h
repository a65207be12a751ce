/* object_listing.h: parses the pages of a bucket's listing, which are untrusted. */
#pragma once
#include "aggregator/s3/config.h"
#include "common/vec.h"

/* Receives an object of size bytes. path is relative to the bucket's prefix, and is empty if it contains NUL
 * or does not fit in BM_WINDOW_PATH_SIZE bytes. Returns 0 or -errno. */
typedef int bm_s3_object_fn(void *context, const char *path, uint64_t size, struct bm_error *err);

/* Calls visit with context for each object in page, the response of bucket for token. Then sets token to that
 * of the next page, or to "" after the last. Returns 0, the first error of visit, or -errno. */
[[nodiscard]] int bm_s3_parse_listing(const struct bm_bucket *bucket, const bm_bytes *page,
				      char token[BM_S3_TOKEN_MAX + 1], bm_s3_object_fn *visit, void *context,
				      struct bm_error *err);
