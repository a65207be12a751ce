#include "aggregator/archive/chunk_reader.h"

#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

static int fail_modified(const struct bm_archive_source *source, struct bm_error *err)
{
	return bm_fail(err, -ESTALE, "%s: the file was modified while it was read", source->path);
}

static int read_chunk(const struct bm_archive_source *source, uint8_t *buffer, size_t size, uint64_t offset,
		      struct bm_error *err)
{
	for (size_t position = 0; position < size;) {
		ssize_t length =
			pread(source->fd, buffer + position, size - position, (off_t)(offset + position));

		if (length <= 0)
			return length ? bm_fail_errno(err, "%s: cannot read", source->path)
				      : fail_modified(source, err);
		position += (size_t)length;
	}
	return 0;
}

/* Sets *checksum. consume may be NULL. */
static int read_chunks(const struct bm_archive_source *source, bm_chunk_fn *consume, void *context,
		       uint64_t *checksum, struct bm_error *err)
{
	uint64_t file_size = source->entry.size;
	uint8_t *buffer = malloc(MIN(file_size + 1, BM_S3_PART_SIZE));
	XXH3_state_t *state = XXH3_createState();
	int rc = buffer && state && !XXH3_64bits_reset(state) ? 0 : bm_fail_memory(err);

	for (uint64_t offset = 0; !rc && offset < file_size; offset += BM_S3_PART_SIZE) {
		size_t size = MIN(file_size - offset, BM_S3_PART_SIZE);

		if ((rc = read_chunk(source, buffer, size, offset, err)))
			break;
		XXH3_64bits_update(state, buffer, size);
		*checksum = XXH3_64bits_digest(state);
		if (consume && offset + size == file_size && *checksum != source->entry.checksum)
			rc = fail_modified(source, err);
		else if (consume)
			rc = consume(context, buffer, size, err);
	}
	XXH3_freeState(state);
	free(buffer);
	return rc;
}

int bm_archive_hash_source(struct bm_archive_source *source, struct bm_error *err)
{
	struct stat status;

	if (fstat(source->fd, &status))
		return bm_fail_errno(err, "%s: cannot read", source->path);
	source->entry.size = (uint64_t)status.st_size;
	return read_chunks(source, nullptr, nullptr, &source->entry.checksum, err);
}

int bm_archive_read_source(const struct bm_archive_source *source, bm_chunk_fn *consume, void *context,
			   struct bm_error *err)
{
	return read_chunks(source, consume, context, &(uint64_t){}, err);
}
