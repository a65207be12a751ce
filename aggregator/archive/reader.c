#include "aggregator/archive/reader.h"

#include "aggregator/archive/chunk_reader.h"
#include "aggregator/archive/entry_path.h"
#include "aggregator/s3/object_listing.h"
#include "common/atomic_file.h"

#include <fcntl.h>
#include <fts.h>
#include <inttypes.h>
#include <unistd.h>

struct entry_listing {
	const struct bm_archive_key *key;
	bm_archive_entries *entries;
};

struct bucket_connection {
	struct bm_bucket bucket;
	struct bm_s3_client *client;
};

static int open_connection(struct bucket_connection *connection, const char *address,
			   const struct bm_archive_options *options, struct bm_error *err)
{
	connection->client = nullptr;
	return bm_bucket_resolve(&connection->bucket, address, &options->s3, err)
		       ?: bm_s3_client_open(&connection->bucket, &options->deadline, &connection->client,
					    err);
}

static int add_entry(void *context, const char *path, uint64_t size, struct bm_error *err)
{
	const struct entry_listing *listing = context;
	struct bm_archive_entry entry;

	if (!bm_archive_parse_path(path, &entry) || entry.key.kind != listing->key->kind ||
	    bm_code_id_conflicts(entry.key.variant, listing->key->variant))
		return 0;
	entry.size = size;
	return bm_vec_push(listing->entries, entry) ? 0 : bm_fail_memory(err);
}

static int list_bucket(const char *address, const struct bm_archive_options *options, const char *directory,
		       struct entry_listing *listing, struct bm_error *err)
{
	struct bucket_connection connection;
	char token[BM_S3_TOKEN_MAX + 1] = "";
	int rc = open_connection(&connection, address, options, err);

	for (bool has_next_page = true; !rc && has_next_page; has_next_page = *token) {
		const bm_bytes *page;

		rc = bm_s3_list_objects(connection.client, directory, "", token, &page, err)
			     ?: bm_s3_parse_listing(&connection.bucket, page, token, add_entry, listing, err);
	}
	bm_s3_client_close(connection.client);
	return rc;
}

static int list_store(const char *store, const char *directory, struct entry_listing *listing,
		      struct bm_error *err)
{
	char path[PATH_MAX];
	int rc = 0;

	snprintf(path, sizeof(path), "%s/%.*s", store, (int)strlen(directory) - 1, directory);
	if (access(path, F_OK))
		return errno == EACCES ? bm_fail_errno(err, "%s: cannot read", path) : 0;

	FTS *tree = fts_open((char *[]){ path, nullptr }, FTS_LOGICAL | FTS_NOCHDIR, nullptr);

	if (!tree)
		return bm_fail_errno(err, "%s: cannot read", path);
	for (const FTSENT *file; !rc && (file = fts_read(tree));) {
		if (file->fts_info == FTS_F)
			rc = add_entry(listing, file->fts_path + strlen(store) + 1,
				       (uint64_t)file->fts_statp->st_size, err);
		else if (file->fts_errno && file->fts_errno != ENOENT)
			rc = bm_fail(err, -file->fts_errno, "%s: cannot read: %s", file->fts_path,
				     strerror(file->fts_errno));
	}
	fts_close(tree);
	return rc;
}

static int list_entries(const void *options, const char *location, const struct bm_archive_key *key,
			bm_archive_entries *entries, struct bm_error *err)
{
	struct entry_listing listing = { key, entries };
	char directory[BM_ARCHIVE_PATH_SIZE];

	bm_archive_format_directory(&key->build_id, directory);
	return bm_is_s3_address(location) ? list_bucket(location, options, directory, &listing, err)
					  : list_store(location, directory, &listing, err);
}

/* Returns the descriptor of a new, unlinked file, or -errno. */
static int create_download_file(struct bm_error *err)
{
	char path[PATH_MAX];

	snprintf(path, sizeof(path), "%s/branchmill-XXXXXX", bm_get_temporary_directory());

	int fd = mkostemp(path, O_CLOEXEC);

	if (fd < 0)
		return bm_fail_errno(err, "%s: cannot create a file for a download; set TMPDIR",
				     bm_get_temporary_directory());
	unlink(path);
	return fd;
}

static int download_object(struct bm_s3_client *client, const char *path, uint64_t size, int fd,
			   struct bm_error *err)
{
	for (uint64_t offset = 0; offset < size; offset += BM_S3_PART_SIZE) {
		const bm_bytes *body;
		int rc = bm_s3_get_range(client, path, offset, MIN(size - offset, BM_S3_PART_SIZE), &body,
					 err);

		if (rc)
			return rc;
		for (size_t position = 0; position < body->count;) {
			ssize_t length = write(fd, body->items + position, body->count - position);

			if (length < 0)
				return bm_fail_errno(err, "%s: cannot write a download of %" PRIu64 " bytes",
						     bm_get_temporary_directory(), size);
			position += (size_t)length;
		}
	}
	return 0;
}

static int fetch_file(const void *options, const char *location, const struct bm_archive_entry *entry,
		      struct bm_archive_file *file, struct bm_error *err)
{
	struct bm_archive_source copy = { file->path, .fd = -1 };
	struct bucket_connection connection;
	char path[BM_ARCHIVE_PATH_SIZE];

	file->download_fd = -1;
	snprintf(file->path, sizeof(file->path), "%s%s%s", location, bm_ends_with(location, "/") ? "" : "/",
		 bm_archive_format_path(entry, path));
	if (!bm_is_s3_address(location))
		return 0;

	int rc = open_connection(&connection, location, options, err);

	if (!rc && (copy.fd = create_download_file(err)) < 0)
		rc = copy.fd;
	rc = rc ?: download_object(connection.client, path, entry->size, copy.fd, err);
	bm_s3_client_close(connection.client);
	rc = rc ?: bm_archive_hash_source(&copy, err);
	if (!rc && copy.entry.checksum != entry->checksum)
		rc = bm_fail(err, -EBADMSG,
			     "%s: corrupt: its checksum is %016" PRIx64 "; archive the file again",
			     file->path, copy.entry.checksum);
	if (!rc)
		file->download_fd = copy.fd;
	else if (copy.fd >= 0)
		close(copy.fd);
	return rc;
}

struct bm_archives bm_archives_make(const char *const *locations, size_t count,
				    const struct bm_archive_options *options)
{
	return (struct bm_archives){ locations, count, options, list_entries, fetch_file };
}
