#include "exporter/target/export_options.h"

#include "exporter/inference/completion.h"
#include "exporter/profile/mismatch_stats.h"

#include <sys/stat.h>

struct bm_binary_finder bm_export_make_finder(const struct bm_export_options *options)
{
	return (struct bm_binary_finder){ .roots = options->roots,
					  .needs_dwarf = options->format && options->format->needs_dwarf,
					  .debuginfod.logger = options->logger };
}

struct bm_binary_profile bm_export_make_profile(const struct bm_profile *profile, const struct bm_elf *file,
						const struct bm_export_options *options)
{
	return (struct bm_binary_profile){ .profile = profile,
					   .file = file,
					   .threads = options->threads,
					   .logger = options->logger,
					   .info_logger =
						   options->binary_path ? options->info_logger : nullptr,
					   .is_plain = options->is_plain,
					   .uses_ip_samples = options->uses_ip_samples,
					   .gcc_version = options->gcc_version,
					   .gcov_version = options->gcov_version };
}

int bm_export_bind_profile(struct bm_binary_profile *binary, const bm_binary_stats_vec *matches,
			   struct bm_error *err)
{
	int rc = bm_binary_profile_bind(binary, matches, err) ?: bm_mismatch_check_code(binary, err) ?: bm_completion_apply(binary, err);

	if (rc)
		bm_binary_profile_free(binary);
	return rc;
}

int bm_export_check_roots(const struct bm_roots *roots, struct bm_error *err)
{
	struct stat status;

	for (size_t i = 0; i < roots->count; i++)
		if (stat(roots->items[i], &status) || !S_ISDIR(status.st_mode))
			return bm_fail(err, -ENOTDIR, "%s: --root must be a directory", roots->items[i]);
	return 0;
}
