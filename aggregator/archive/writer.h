/* writer.h: adds files to the archive of a store or a bucket. A writer belongs to one thread. Any number of
 * writers, readers and servers can use an archive concurrently. The functions return 0 or -errno. */
#pragma once
#include "aggregator/archive/chunk_reader.h"

#include <sys/stat.h>

/* It must not be moved while it is open. Its fields are private. */
struct bm_archive_writer {
	const char *location;
	const struct bm_logger *logger;
	struct bm_bucket bucket;
	_Atomic uint64_t deadline;
	struct bm_s3_client *client; /* NULL for a store */
	int store_fd;		     /* negative until the first file is added to a store */
	struct stat store_status;
};

/* Opens the archive of location, an s3:// address or a store's directory. location, s3 and logger must
 * outlive writer. A missing directory is created with the first file, which is reported to logger. */
[[nodiscard]] int bm_archive_writer_open(struct bm_archive_writer *writer, const char *location,
					 const struct bm_s3_options *s3, const struct bm_logger *logger,
					 struct bm_error *err);
/* Closes writer. Accepts one that failed to open. */
void bm_archive_writer_close(struct bm_archive_writer *writer);

/* Stores source, which bm_archive_hash_source() has completed, atomically and durably. */
[[nodiscard]] int bm_archive_add_file(struct bm_archive_writer *writer,
				      const struct bm_archive_source *source, struct bm_error *err);
