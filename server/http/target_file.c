#include "server/http/target_file.h"

#include "common/atomic_file.h"
#include "common/util.h"

#include <unistd.h>

/* Makes file available under name in a temporary directory. The exporter opens its target by path, which a
 * download lacks, and recognizes the other builds of a program by their file names. */
static int create_alias(struct bm_target_file *target, const struct bm_elf *file, const char *name,
			struct bm_error *err)
{
	const char *parent = bm_get_temporary_directory();
	struct bm_atomic_file out = {};
	char real_path[PATH_MAX];

	snprintf(target->directory, PATH_MAX, "%s/branchmill-XXXXXX", parent);
	if (!mkdtemp(target->directory) ||
	    snprintf(target->path, PATH_MAX, "%s/%s", target->directory, name) >= PATH_MAX) {
		*target = (struct bm_target_file){};
		return bm_fail(err, -EIO, "%s: cannot create a directory: %m", parent);
	}
	if (!bm_finder_is_unlinked(file))
		return realpath(file->path, real_path) && !symlink(real_path, target->path)
			       ? 0
			       : bm_fail_errno(err, "%s: cannot link to %s", target->path, file->path);

	int rc = bm_atomic_file_open_private(&out, target->path, err);

	if (rc)
		return rc;
	fwrite(file->image.pos, 1, file->image.remaining, out.stream);
	return bm_atomic_file_commit(&out, err);
}

int bm_target_file_open(struct bm_target_file *target, const struct bm_identity *identity,
			const struct bm_binary *profiled, const struct bm_export_options *options,
			struct bm_error *err)
{
	const struct bm_binary binary = { profiled->path, identity->build_id, profiled->kind,
					  identity->code_id };
	struct bm_binary_finder finder = bm_export_make_finder(options);
	char id[BM_IDENTITY_TEXT_SIZE];
	struct bm_elf file;
	int rc = bm_finder_open_build(&finder, &binary, &file, err);

	*target = (struct bm_target_file){};
	bm_debuginfod_free(&finder.debuginfod);
	bm_identity_format(identity, id);
	if (rc == -ENOTUNIQ)
		return bm_fail(err, rc, "target=%s is ambiguous; pass an ID that includes the code ID: %s",
			       id, err->message);
	if (rc == -ENOMEM)
		return rc;
	if (rc)
		return bm_fail(
			err, -ENOENT,
			"target=%s: this server has no file of that build; add it with `branchmill archive STORE BINARY`",
			id);
	if (bm_finder_is_unlinked(&file) || strcmp(basename(file.path), basename(profiled->path)) != 0)
		rc = create_alias(target, &file, basename(profiled->path), err);
	else
		snprintf(target->path, PATH_MAX, "%s", file.path);
	bm_elf_close(&file);
	return rc;
}

void bm_target_file_close(struct bm_target_file *target)
{
	if (*target->directory) {
		unlink(target->path);
		rmdir(target->directory);
	}
}
