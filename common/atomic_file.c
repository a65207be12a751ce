#include "common/atomic_file.h"

#include "common/error.h"
#include "common/util.h"

#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#define BUFFER_SIZE (BM_MIB / 4)

struct bm_fd_path bm_get_fd_path(int fd)
{
	struct bm_fd_path path;

	snprintf(path.text, sizeof(path.text), "/proc/self/fd/%d", fd);
	return path;
}

/* Returns -1 if the file system lacks O_TMPFILE, or if /proc, which linkat() needs, is not mounted. */
static int open_unnamed(int directory_fd, const char *path, int directory_length, mode_t mode)
{
	char *directory = directory_length ? strndup(path, (size_t)directory_length) : strdup(".");
	int fd = directory ? openat(directory_fd, directory, O_RDWR | O_TMPFILE | O_CLOEXEC, mode) : -1;

	free(directory);
	if (fd < 0 || !access(bm_get_fd_path(fd).text, F_OK))
		return fd;
	close(fd);
	return -1;
}

static int open_temporary(struct bm_atomic_file *out, mode_t mode)
{
	uint64_t random_suffix = bm_hash_u64(bm_read_clock(CLOCK_REALTIME) + ((uint64_t)gettid() << 40));
	int directory_length = (int)(basename(out->path) - out->path);
	char *name;

	if (asprintf(&name, "%.*s.branchmill-%016" PRIx64, directory_length, out->path, random_suffix) < 0)
		return -1;

	int fd = open_unnamed(out->directory_fd, out->path, directory_length, mode);

	out->is_unnamed = fd >= 0;
	if (fd < 0)
		fd = openat(out->directory_fd, name, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, mode);
	if (fd < 0)
		free(name);
	else
		out->temporary_path = name;
	return fd;
}

/* Takes ownership of fd, which is negative with errno set if path could not be opened. */
static int open_stream(struct bm_atomic_file *out, int fd, const char *path, struct bm_error *err)
{
	out->stream = fd < 0 ? nullptr : fdopen(fd, "w");
	if (out->stream) {
		out->buffer = malloc(BUFFER_SIZE);
		setvbuf(out->stream, out->buffer, _IOFBF, BUFFER_SIZE);
		return 0;
	}

	int rc = bm_fail_errno(err, "%s: cannot write", path);

	if (fd >= 0)
		close(fd);
	bm_atomic_file_discard(out);
	return rc;
}

static int open_output(struct bm_atomic_file *out, const char *path, mode_t allowed_mode,
		       struct bm_error *err)
{
	struct stat status;
	bool is_stdout = !strcmp(path, "-"), exists = !is_stdout && !stat(path, &status);
	bool is_replaceable = exists && S_ISREG(status.st_mode) && status.st_nlink;
	int fd;

	*out = (struct bm_atomic_file){ .path = is_replaceable ? realpath(path, nullptr) : strdup(path),
					.directory_fd = AT_FDCWD };
	if (!out->path)
		return bm_fail_errno(err, "%s: cannot write", path);
	if (is_stdout)
		fd = fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 0);
	else if (exists && !is_replaceable)
		fd = open(path, O_WRONLY | O_TRUNC | O_CLOEXEC);
	else
		fd = open_temporary(out, (exists ? status.st_mode : DEFFILEMODE) & allowed_mode);
	return open_stream(out, fd, path, err);
}

int bm_atomic_file_open(struct bm_atomic_file *out, const char *path, struct bm_error *err)
{
	return open_output(out, path, ACCESSPERMS, err);
}

int bm_atomic_file_open_private(struct bm_atomic_file *out, const char *path, struct bm_error *err)
{
	return open_output(out, path, S_IRUSR | S_IWUSR, err);
}

int bm_atomic_file_open_at(struct bm_atomic_file *out, int directory_fd, const char *path,
			   struct bm_error *err)
{
	*out = (struct bm_atomic_file){ .path = strdup(path), .directory_fd = directory_fd };
	return open_stream(out, out->path ? open_temporary(out, S_IRUSR | S_IWUSR) : -1, path, err);
}

bool bm_path_is_same_file(const char *first, const char *second)
{
	struct stat a, b;

	return first && !stat(first, &a) && !stat(second, &b) && S_ISREG(a.st_mode) && a.st_dev == b.st_dev &&
	       a.st_ino == b.st_ino;
}

bool bm_flush_stream(FILE *stream)
{
	if (!ferror(stream))
		return !fflush(stream);
	/* errno no longer holds the error of the failed write. Another write reproduces it. */
	if (fputc(0, stream) != EOF && !fflush(stream))
		errno = EIO;
	return false;
}

/* Closes the stream and renames the file to out->path. Returns false with errno set on failure. */
static bool publish_file(struct bm_atomic_file *out)
{
	FILE *stream = out->stream;

	if (out->is_unnamed && linkat(AT_FDCWD, bm_get_fd_path(fileno(stream)).text, out->directory_fd,
				      out->temporary_path, AT_SYMLINK_FOLLOW))
		return false;
	out->is_unnamed = false;
	out->stream = nullptr;
	return !fclose(stream) && !(out->temporary_path && renameat(out->directory_fd, out->temporary_path,
								    out->directory_fd, out->path));
}

int bm_atomic_file_commit(struct bm_atomic_file *out, struct bm_error *err)
{
	int rc = 0;

	if (!bm_flush_stream(out->stream) || !publish_file(out)) {
		rc = bm_fail_errno(err, "%s: cannot write", out->path);
	} else {
		free(out->temporary_path);
		out->temporary_path = nullptr;
	}
	bm_atomic_file_discard(out);
	return rc;
}

void bm_atomic_file_discard(struct bm_atomic_file *out)
{
	if (out->stream)
		fclose(out->stream);
	if (out->temporary_path && !out->is_unnamed)
		unlinkat(out->directory_fd, out->temporary_path, 0);
	free(out->temporary_path);
	free(out->buffer);
	free(out->path);
	*out = (struct bm_atomic_file){};
}

const char *bm_get_temporary_directory(void)
{
	const char *directory = getenv("TMPDIR");

	return directory && *directory ? directory : "/var/tmp";
}

bool bm_make_directory(const char *path, mode_t mode)
{
	char ancestor[PATH_MAX];
	size_t length = strlen(path);

	while (length > 1 && path[length - 1] == '/')
		length--;
	snprintf(ancestor, sizeof(ancestor), "%.*s", (int)length, path);
	for (char *slash = ancestor; *slash && (slash = strchr(slash + 1, '/'));) {
		*slash = 0;
		mkdir(ancestor, 0777);
		*slash = '/';
	}
	return mkdir(path, mode & ACCESSPERMS) ? errno == EEXIST : !chmod(path, mode);
}

bool bm_sync_directory(int directory_fd, const char *path)
{
	int fd = openat(directory_fd, path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	bool ok = fd >= 0 && !fsync(fd);

	if (fd >= 0)
		close(fd);
	return ok;
}
