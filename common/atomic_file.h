/* atomic_file.h: an output file that replaces its path atomically.
 * "-" is standard output; a device, a pipe or an unlinked file is written directly; a symbolic link is
 * followed. */
#pragma once
#include <stdio.h>
#include <sys/types.h>

struct bm_error;

struct bm_atomic_file {
	FILE *stream; /* Write errors need no check: bm_atomic_file_commit() reports them. */
	char *path, *buffer;
	char *temporary_path; /* NULL when writing directly to path */
	int directory_fd;     /* Both paths are relative to it. */
	bool is_unnamed;      /* O_TMPFILE: not linked until the commit, so a killed process leaves no file */
};

/* Opens a temporary file that will replace path. Returns 0, or -errno with out zeroed. */
[[nodiscard]] int bm_atomic_file_open(struct bm_atomic_file *out, const char *path, struct bm_error *err);
/* Opens out like bm_atomic_file_open(), with at most mode 0600, even if it replaces a more permissive file.
 */
[[nodiscard]] int bm_atomic_file_open_private(struct bm_atomic_file *out, const char *path,
					      struct bm_error *err);
/* Opens a temporary file with mode 0600 that will replace path, which is relative to directory_fd, whatever
 * its type. directory_fd must outlive out. Returns 0, or -errno with out zeroed. */
[[nodiscard]] int bm_atomic_file_open_at(struct bm_atomic_file *out, int directory_fd, const char *path,
					 struct bm_error *err);
/* Flushes the file and renames it to its path. Returns 0 or -errno; out is released in both cases. */
[[nodiscard]] int bm_atomic_file_commit(struct bm_atomic_file *out, struct bm_error *err);
/* Releases out and leaves an existing file at its path unchanged. Accepts a zeroed or committed out. */
void bm_atomic_file_discard(struct bm_atomic_file *out);

struct bm_fd_path {
	char text[32];
};

/* Returns the path under /proc that reopens fd, even if its file is unlinked. */
struct bm_fd_path bm_get_fd_path(int fd);

/* Returns whether first and second resolve to the same regular file. first may be NULL. */
bool bm_path_is_same_file(const char *first, const char *second);

/* Flushes stream. Returns false with errno set if that or any earlier write to stream failed. */
bool bm_flush_stream(FILE *stream);
/* Returns the directory for large temporary files: $TMPDIR, or else /var/tmp. */
const char *bm_get_temporary_directory(void);
/* Creates the directory path and its ancestors. path gets mode regardless of the umask, unless it exists
 * already. Returns false with errno set on failure. */
bool bm_make_directory(const char *path, mode_t mode);
/* Calls fsync() on the directory path, relative to directory_fd. Returns false with errno set on failure. */
bool bm_sync_directory(int directory_fd, const char *path);
