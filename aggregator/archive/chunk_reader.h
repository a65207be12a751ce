/* chunk_reader.h: reads a file of any size through one buffer, and computes its checksums. */
#pragma once
#include "aggregator/s3/client.h"
#include "common/profile/archive_entry.h"

/* Receives the next size bytes of a file: BM_S3_PART_SIZE, except in the last call. Returns 0 or -errno. */
typedef int bm_chunk_fn(void *context, const void *data, size_t size, struct bm_error *err);

/* A file to archive. */
struct bm_archive_source {
	const char *path; /* for messages */
	int fd;
	struct bm_archive_entry entry;
};

/* Sets the size and the checksum of source->entry from the contents of source->fd. Returns 0 or -errno. */
[[nodiscard]] int bm_archive_hash_source(struct bm_archive_source *source, struct bm_error *err);
/* Passes the contents of source to consume, with context. Returns 0, the error of consume, or -errno. If the
 * contents differ from those that were hashed, fails with -ESTALE before the last chunk is passed. */
[[nodiscard]] int bm_archive_read_source(const struct bm_archive_source *source, bm_chunk_fn *consume,
					 void *context, struct bm_error *err);
