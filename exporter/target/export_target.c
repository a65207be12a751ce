#include "exporter/target/export_target.h"

#include "exporter/profile/binary_match.h"

int bm_export_select_binaries(const struct bm_profile *profile, const struct bm_export_options *options,
			      struct bm_elf *file, bm_binary_stats_vec *matches, struct bm_error *err)
{
	bm_binary_stats_vec all_stats = {};

	*file = (struct bm_elf){};
	if (!options->binary_path)
		return bm_binary_stats_collect(profile, matches, err);

	int rc = bm_elf_open(file, options->binary_path, err)
			 ?: bm_binary_stats_collect(profile, &all_stats, err);

	if (!rc)
		rc = bm_match_binaries(profile, &all_stats, file, options->profiled_name, options->logger,
				       matches, err);
	if (rc && all_stats.count && !matches->count && options->allows_other_build)
		rc = bm_match_binaries(profile, &all_stats, file, basename(file->path), options->logger,
				       matches, err);
	bm_vec_free(&all_stats);
	if (rc) {
		bm_vec_free(matches);
		bm_elf_close(file);
	}
	return rc;
}

int bm_export_check_bolt_output(const struct bm_elf *file, const struct bm_export_options *options,
				struct bm_error *err)
{
	const struct bm_format *format = options->format;

	if (format->bolt_policy == BM_BOLT_ACCEPT || !bm_elf_is_bolt_output(file))
		return 0;
	if (format->bolt_policy == BM_BOLT_REJECT)
		return bm_fail(
			err, -ENODATA,
			"%s: BOLT has moved its code, so no block map describes it; for -f %s, profile BOLT's input binary",
			file->path, format->name);
	if (format->bolt_policy == BM_BOLT_WARN_DEBUG_INFO) {
		bm_warn(options->logger,
			"%s was optimized by BOLT; its debug information describes its code only if BOLT ran with -update-debug-sections",
			file->path);
		return 0;
	}
	if (bm_elf_has_section(file, ".note.bolt_bat"))
		return 0;
	bm_error_set(
		err,
		"%s: BOLT optimized it without --enable-bat, so BOLT cannot apply its profile to the original binary; profile the original, or optimize it again with --enable-bat",
		file->path);
	if (format->bolt_policy == BM_BOLT_REJECT_WITHOUT_BAT)
		return -ENODATA;
	bm_warn(options->logger, "%s", err->message);
	return 0;
}

/* Binds target unless rc is an error, and closes it on any failure. */
static int bind_target(struct bm_export_target *target, const struct bm_profile *profile,
		       const struct bm_export_options *options, int rc, struct bm_error *err)
{
	target->binary_profile = bm_export_make_profile(profile, &target->file, options);
	bm_profile_get_all_rows(profile, target->binary_profile.tables);
	rc = rc ?: bm_export_bind_profile(&target->binary_profile, &target->matches, err);
	if (rc)
		bm_export_target_close(target);
	return rc;
}

int bm_export_target_open(struct bm_export_target *target, const struct bm_profile *profile,
			  const struct bm_export_options *options, struct bm_error *err)
{
	struct bm_binary_finder finder = bm_export_make_finder(options);

	*target = (struct bm_export_target){};

	int rc = bm_export_check_roots(&options->roots, err);

	if (!rc && options->is_target)
		rc = bm_elf_open(&target->file, options->binary_path, err);
	else if (!rc)
		rc = bm_export_select_binaries(profile, options, &target->file, &target->matches, err);
	rc = rc ?: bm_finder_attach_debug_files(&finder, &target->file, err);
	bm_debuginfod_free(&finder.debuginfod);
	if (!rc && options->is_target)
		rc = bm_mapped_profile_create(&target->mapped, profile, &target->file, options,
					      &target->matches, err);
	return bind_target(target, target->mapped.profile ?: profile, options, rc, err);
}

void bm_export_target_close(struct bm_export_target *target)
{
	bm_binary_profile_free(&target->binary_profile);
	bm_vec_free(&target->matches);
	bm_mapped_profile_free(&target->mapped);
	bm_elf_close(&target->file);
	*target = (struct bm_export_target){};
}

/* Opens the file of target's only binary. Every lookup error except -ENOMEM becomes -ENOENT. */
static int open_single_binary(const struct bm_profile *profile, const struct bm_export_options *options,
			      struct bm_export_target *target, struct bm_error *err)
{
	struct bm_binary_finder finder = bm_export_make_finder(options);
	struct bm_binary binary = *target->matches.items->binary;

	bm_vec_each(stats, &target->matches)
		if (!binary.code_id)
			binary.code_id = stats->binary->code_id;
	if (bm_match_has_conflicting_code(&target->matches, &binary, binary.code_id)) {
		bm_error_set(
			err,
			"%s: binaries with different code have this %s; select a time range or labels with only one of them, or convert the native profile with -b BINARY",
			binary.path, binary.build_id.size ? "build ID" : "path");
		bm_error_list_binaries(profile, &target->matches, err);
		return -ESTALE;
	}

	int rc = bm_finder_open_binary(&finder, &binary, &target->file, err);

	bm_debuginfod_free(&finder.debuginfod);
	return rc && rc != -ENOMEM ? -ENOENT : rc;
}

int bm_export_target_find(struct bm_export_target *target, const struct bm_profile *profile,
			  const struct bm_export_options *options, struct bm_error *err)
{
	*target = (struct bm_export_target){};

	int rc = bm_binary_stats_collect(profile, &target->matches, err);

	if (!rc && !target->matches.count)
		rc = bm_fail(err, -ENODATA, "no usable samples");
	return bind_target(target, profile, options, rc ?: open_single_binary(profile, options, target, err),
			   err);
}
