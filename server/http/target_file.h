/* target_file.h: provides the build that a request's target parameter names as a local file. */
#pragma once
#include "common/profile/identity.h"
#include "exporter/export.h"

struct bm_target_file {
	char path[PATH_MAX];
	char directory[PATH_MAX]; /* a temporary directory that holds path, or empty */
};

/* Finds the build identity, in the archives of options or else where the binary profiled would be, and sets
 * target->path, which has the file name of profiled. Returns 0 or -errno (-ENOENT: not found; -ENOTUNIQ:
 * identity is ambiguous). */
[[nodiscard]] int bm_target_file_open(struct bm_target_file *target, const struct bm_identity *identity,
				      const struct bm_binary *profiled,
				      const struct bm_export_options *options, struct bm_error *err);
/* Deletes the temporary directory. Accepts a zeroed target, and one that failed to open. */
void bm_target_file_close(struct bm_target_file *target);
