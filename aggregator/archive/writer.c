#include "aggregator/archive/writer.h"

#include "aggregator/archive/entry_path.h"
#include "aggregator/s3/upload.h"
#include "aggregator/store/writer.h"
#include "common/atomic_file.h"

#include <fcntl.h>
#include <sys/fsuid.h>
#include <unistd.h>

int bm_archive_writer_open(struct bm_archive_writer *writer, const char *location,
			   const struct bm_s3_options *s3, const struct bm_logger *logger,
			   struct bm_error *err)
{
	struct stat status;

	*writer = (struct bm_archive_writer){ location, logger, .deadline = UINT64_MAX, .store_fd = -1 };
	if (bm_is_s3_address(location))
		return bm_bucket_resolve(&writer->bucket, location, s3, err)
			       ?: bm_s3_client_open(&writer->bucket, &writer->deadline, &writer->client, err);
	if (strstr(location, "://"))
		return bm_fail(err, -EINVAL, "the only supported URL is " BM_S3_SCHEME "BUCKET/PREFIX");
	if (!stat(location, &status) && !S_ISDIR(status.st_mode))
		return bm_fail(err, -ENOTDIR,
			       "%s: not a directory; the first argument is a store or " BM_S3_SCHEME
			       "BUCKET/PREFIX",
			       location);
	return 0;
}

void bm_archive_writer_close(struct bm_archive_writer *writer)
{
	bm_s3_client_close(writer->client);
	if (writer->store_fd >= 0)
		close(writer->store_fd);
}

static int upload_chunk(void *upload, const void *data, size_t size, struct bm_error *err)
{
	return bm_s3_upload_write(upload, data, size, err);
}

static int upload_file(struct bm_s3_client *client, const struct bm_archive_source *source, const char *path,
		       struct bm_error *err)
{
	struct bm_s3_upload upload = { client, path, .size = source->entry.size };
	int rc = bm_archive_read_source(source, upload_chunk, &upload, err);

	bm_s3_upload_close(&upload);
	return rc;
}

static int open_store(struct bm_archive_writer *writer, struct bm_error *err)
{
	bool is_new = access(writer->location, F_OK);

	if (!bm_make_directory(writer->location, BM_STORE_DIRECTORY_MODE) ||
	    (writer->store_fd = open(writer->location, O_RDONLY | O_DIRECTORY | O_CLOEXEC)) < 0 ||
	    fstat(writer->store_fd, &writer->store_status))
		return bm_fail_errno(err, "%s: cannot open the store directory", writer->location);
	if (is_new)
		bm_warn(writer->logger, "%s: created the store directory", writer->location);
	return 0;
}

/* Gives fd mode and the store's group. Only a member can set that group; a directory with the set-group-ID
 * bit provides it to other users. */
static bool set_permissions(int fd, const struct stat *store, mode_t mode)
{
	return (!fchown(fd, (uid_t)-1, store->st_gid) || errno == EPERM) && !fchmod(fd, mode);
}

/* Durably creates the directory path with the access that the store gives its group, unless it exists. */
static bool make_subdirectory(const struct bm_archive_writer *writer, const char *path)
{
	const struct stat *store = &writer->store_status;
	mode_t mode = S_IRWXU | (store->st_mode & (S_IRWXG | S_ISGID));

	if (mkdirat(writer->store_fd, path, mode))
		return errno == EEXIST;

	int fd = openat(writer->store_fd, path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
	bool ok = fd >= 0 && set_permissions(fd, store, mode) && bm_sync_directory(fd, "..");

	if (fd >= 0)
		close(fd);
	return ok;
}

static int write_chunk(void *context, const void *data, size_t size, struct bm_error *err)
{
	const struct bm_atomic_file *out = context;

	return fwrite(data, size, 1, out->stream) ? 0 : bm_fail_errno(err, "%s: cannot write", out->path);
}

/* path is relative to the store, also in messages. It is modified. */
static int copy_file(const struct bm_archive_writer *writer, const struct bm_archive_source *source,
		     char *path, struct bm_error *err)
{
	struct bm_atomic_file out = {};

	for (char *slash = path; (slash = strchr(slash + 1, '/')); *slash = '/') {
		*slash = 0;
		if (!make_subdirectory(writer, path))
			return bm_fail_errno(err, "%s: cannot create the directory", path);
	}

	int rc = bm_atomic_file_open_at(&out, writer->store_fd, path, err)
			 ?: bm_archive_read_source(source, write_chunk, &out, err);

	if (!rc && (!bm_flush_stream(out.stream) ||
		    !set_permissions(fileno(out.stream), &writer->store_status, BM_STORE_FILE_MODE) ||
		    fsync(fileno(out.stream))))
		rc = bm_fail_errno(err, "%s: cannot write", path);
	rc = rc ?: bm_atomic_file_commit(&out, err);
	bm_atomic_file_discard(&out);
	*strrchr(path, '/') = 0;
	if (!rc && !bm_sync_directory(writer->store_fd, path))
		rc = bm_fail_errno(err, "%s: cannot write", path);
	return rc;
}

int bm_archive_add_file(struct bm_archive_writer *writer, const struct bm_archive_source *source,
			struct bm_error *err)
{
	char path[BM_ARCHIVE_PATH_SIZE];

	bm_archive_format_path(&source->entry, path);
	if (writer->client)
		return upload_file(writer->client, source, path, err);

	int rc = writer->store_fd < 0 ? open_store(writer, err) : 0;

	if (rc)
		return rc;

	/* Root writes as the store's owner, who can then read and delete the files, and cannot redirect the
	 * writes with a symbolic link. For other users, these calls have no effect. */
	int previous_gid = setfsgid(writer->store_status.st_gid);
	int previous_uid = setfsuid(writer->store_status.st_uid);

	rc = copy_file(writer, source, path, err);
	setfsuid((uid_t)previous_uid);
	setfsgid((gid_t)previous_gid);
	return rc ? bm_fail(err, rc, "%s: %s", writer->location, err->message) : 0;
}
