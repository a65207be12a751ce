#include "exporter/export.h"

#include "common/atomic_file.h"
#include "common/escape.h"
#include "common/profile/binary_filter.h"
#include "common/profile/binary_name.h"
#include "common/profile/bmprof_writer.h"
#include "exporter/inference/completion.h"
#include "exporter/profile/binary_match.h"

#include <inttypes.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

constexpr int NAME_LENGTH_MAX = 200; /* reserves space in NAME_MAX for a number and a suffix */
/* Below this count, code with 0.1% of the binary's branches has fewer than 100 of them. */
constexpr unsigned BRANCH_COUNT_MIN = 100000;

static void warn_if_few_branches(const struct bm_binary_profile *binary,
				 const struct bm_export_options *options)
{
	uint64_t branch_count = bm_get_measured_branches(&binary->total);

	if (!options->format->is_visualization && branch_count < BRANCH_COUNT_MIN)
		bm_warn(options->logger,
			"%s: %" PRIu64 " taken branches are too few to optimize with; for at least %u, %s",
			options->binary_path ?: binary->matches->items->binary->path, branch_count,
			BRANCH_COUNT_MIN,
			branch_count ? "record for longer or add more recordings"
				     : "record with branch stacks");
}

/* binary must be bound, unless the format is native. */
static int write_files(const struct bm_binary_profile *binary, const struct bm_export_options *options,
		       const char *stem, struct bm_error *err)
{
	const struct bm_format *format = options->format;
	struct bm_atomic_file out[BM_FORMAT_FILES_MAX] = {};
	struct bm_export_paths paths;
	int rc = bm_format_get_paths(format, stem, !format->is_native && !options->binary_path, &paths, err);

	for (size_t i = 0; !rc && i < paths.count; i++)
		rc = bm_atomic_file_open(&out[i], paths.items[i], err);
	if (!rc && !format->is_native)
		rc = format->write(binary, (FILE *[]){ out[0].stream, out[1].stream }, err);
	else if (!rc)
		rc = bm_bmprof_write(binary->profile, options->threads, out[0].stream, err);
	/* Flush the second file first, so that neither is committed unless both were written. */
	if (!rc && paths.count > 1 && (fflush(out[1].stream) || ferror(out[1].stream)))
		rc = bm_fail_errno(err, "%s: cannot write", out[1].path);
	for (size_t i = 0; i < paths.count; i++) {
		rc = rc ?: bm_atomic_file_commit(&out[i], err);
		bm_atomic_file_discard(&out[i]);
	}
	return rc;
}

static int write_binary_profile(const struct bm_binary_profile *binary,
				const struct bm_export_options *options, const char *stem,
				struct bm_error *err)
{
	int rc = bm_export_check_bolt_output(binary->file, options, err)
			 ?: write_files(binary, options, stem, err);

	if (!rc) {
		bm_completion_log_summary(binary);
		warn_if_few_branches(binary, options);
	}
	return rc;
}

/* Writes profile in the native format; if options specify a binary, only the binaries in matches. */
static int write_native(const struct bm_profile *profile, const bm_binary_stats_vec *matches,
			const struct bm_export_options *options, struct bm_error *err)
{
	struct bm_binary_profile output = {};
	struct bm_profile *filtered = nullptr;

	bm_profile_get_all_rows(profile, output.tables);

	int rc = options->binary_path ? bm_filter_binaries(profile, output.tables, matches, &filtered, err)
				      : 0;

	output.profile = filtered ?: profile;
	rc = rc ?: write_files(&output, options, options->output_path, err);
	bm_profile_free(filtered);
	return rc;
}

/* Returns the output path for binary, without a suffix; the caller frees it. A name that is already in
 * name_counts gets "~N" appended. Returns NULL if out of memory. */
static char *make_output_path(const struct bm_export_options *options, const struct bm_binary *binary,
			      struct bm_hash_map *name_counts)
{
	char name[NAME_LENGTH_MAX + 1], counter_suffix[24] = "", *path;
	char module[NAME_MAX + 1];

	if (binary->kind == BM_BINARY_MODULE && bm_name_parse_module(binary->path, module))
		snprintf(name, sizeof(name), "%.*s.ko", NAME_LENGTH_MAX - (int)strlen(".ko"), module);
	else
		snprintf(name, sizeof(name), "%s",
			 binary->kind == BM_BINARY_KERNEL ? "vmlinux" : basename(binary->path));
	bm_sanitize_file_name(name, true);

	uint64_t key = XXH3_64bits(name, strlen(name)), use_count = bm_hash_map_get(name_counts, key) + 1;

	if (use_count > 1)
		snprintf(counter_suffix, sizeof(counter_suffix), "~%" PRIu64, use_count);
	if (!bm_hash_map_put(name_counts, key, use_count) ||
	    asprintf(&path, "%s/%s%s", options->output_path, name, counter_suffix) < 0)
		return nullptr;
	return path;
}

/* Returns a key that is equal for all binaries that bm_match_is_same_code() can join. */
static uint64_t get_group_key(const struct bm_binary *binary)
{
	if (binary->kind == BM_BINARY_KERNEL)
		return 0;
	return binary->build_id.size ? XXH3_64bits(binary->build_id.bytes, BM_BUILD_ID_MAX)
				     : bm_hash_u64((uintptr_t)binary);
}

/* Maps each group key to the position of its first binary in all_stats, and sets next[i] to the position of
 * the next binary with the key of binary i. A position is an index plus one. Returns false if out of
 * memory. */
static bool link_by_group_key(const bm_binary_stats_vec *all_stats, struct bm_hash_map *first, size_t *next)
{
	for (size_t i = all_stats->count; i--;) {
		uint64_t key = get_group_key(all_stats->items[i].binary);

		next[i] = bm_hash_map_get(first, key);
		if (!bm_hash_map_put(first, key, i + 1))
			return false;
	}
	return true;
}

/* Appends to group the binaries that share an output file with stats, or none if an earlier binary represents
 * them. Returns false if out of memory. */
static bool collect_group(const bm_binary_stats_vec *all_stats, const struct bm_hash_map *first,
			  const size_t *next, const struct bm_binary_stats *stats, bm_binary_stats_vec *group)
{
	for (size_t position = bm_hash_map_get(first, get_group_key(stats->binary)); position;
	     position = next[position - 1]) {
		const struct bm_binary_stats *other = &all_stats->items[position - 1];

		if (!bm_match_is_same_code(all_stats, other->binary, stats->binary))
			continue;
		if (other < stats)
			return true;
		if (!bm_vec_push(group, *other))
			return false;
	}
	return true;
}

/* Exports group and increments *written_count, or logs that it was skipped. Returns 0 or -errno. */
static int export_group(const struct bm_profile *profile, const bm_binary_stats_vec *group,
			struct bm_binary_finder *finder, const struct bm_binary_partition *partition,
			const struct bm_export_options *options, struct bm_hash_map *name_counts,
			size_t *written_count, struct bm_error *err)
{
	const struct bm_binary_stats *stats = group->items;
	struct bm_elf file = {};
	struct bm_binary_profile binary = bm_export_make_profile(profile, &file, options);
	int rc = bm_finder_open_binary(finder, stats->binary, &file, err);
	bool is_skipped = rc && rc != -ENOMEM;

	if (!rc) {
		char *path = make_output_path(options, stats->binary, name_counts);

		if (group->count > 1)
			bm_profile_get_all_rows(profile, binary.tables);
		else
			bm_partition_get_rows(partition, stats->number, binary.tables);
		rc = path ? bm_export_bind_profile(&binary, group, err) : bm_fail_memory(err);
		rc = rc ?: write_binary_profile(&binary, options, path, err);
		is_skipped = rc == -ENODATA || rc == -ESTALE;
		free(path);
	}
	bm_binary_profile_free(&binary);
	bm_elf_close(&file);
	*written_count += !rc;
	if (!is_skipped)
		return rc;
	bm_warn(options->logger, "skipped %s", err->message);
	return 0;
}

static int export_all_binaries(const struct bm_profile *profile, const bm_binary_stats_vec *all_stats,
			       struct bm_binary_finder *finder, const struct bm_export_options *options,
			       struct bm_error *err)
{
	bm_vec_each(stats, all_stats)
		if (bm_match_is_unnamed(stats->binary))
			return bm_fail(
				err, -EINVAL,
				"a text input does not identify its binary; specify the binary with -b");
	if (!strcmp(options->output_path, "-"))
		return bm_fail(err, -EINVAL,
			       "standard output can hold only one binary's profile; select it with -b");

	bool is_created = !mkdir(options->output_path, 0777);
	struct bm_binary_partition partition = {};
	struct bm_hash_map name_counts = {}, first = {};
	struct stat status;
	size_t written_count = 0;

	if (!is_created && errno != EEXIST)
		return bm_fail_errno(err, "%s: cannot create the directory", options->output_path);
	if (stat(options->output_path, &status) || !S_ISDIR(status.st_mode))
		return bm_fail(err, -ENOTDIR,
			       "%s: not a directory; for a single file, select a binary with -b",
			       options->output_path);

	size_t *next = calloc(all_stats->count, sizeof(*next));
	int rc = next && link_by_group_key(all_stats, &first, next)
			 ? bm_partition_init(&partition, profile, err)
			 : bm_fail_memory(err);

	for (size_t i = 0; !rc && i < all_stats->count; i++) {
		bm_binary_stats_vec group = {};

		if (!collect_group(all_stats, &first, next, &all_stats->items[i], &group))
			rc = bm_fail_memory(err);
		else if (group.count)
			rc = export_group(profile, &group, finder, &partition, options, &name_counts,
					  &written_count, err);
		bm_vec_free(&group);
	}
	if (!rc && !written_count) {
		rc = bm_fail(err, -ENOENT, "no binary with usable samples was found; specify one with -b");
		bm_error_list_binaries(profile, all_stats, err);
	}
	if (is_created && !written_count)
		rmdir(options->output_path);
	bm_partition_free(&partition);
	bm_hash_map_free(&name_counts);
	bm_hash_map_free(&first);
	free(next);
	return rc;
}

int bm_export_profile(const struct bm_profile *profile, const struct bm_export_options *options,
		      struct bm_error *err)
{
	if (options->is_target || (!options->format->is_native && options->binary_path)) {
		struct bm_export_target target;
		int rc = bm_export_target_open(&target, profile, options, err);

		if (!rc && options->format->is_native)
			rc = write_native(target.binary_profile.profile, &target.matches, options, err);
		else if (!rc)
			rc = write_binary_profile(&target.binary_profile, options, options->output_path, err);
		bm_export_target_close(&target);
		return rc;
	}

	struct bm_elf file = {};
	struct bm_binary_finder finder = bm_export_make_finder(options);
	bm_binary_stats_vec all_stats = {};
	int rc = bm_export_check_roots(&options->roots, err)
			 ?: bm_export_select_binaries(profile, options, &file, &all_stats, err);

	if (!rc && !all_stats.count) {
		rc = bm_fail(err, -ENODATA, "no usable samples");
		bm_error_list_binaries(profile, &all_stats, err);
	}
	if (!rc && !options->format->is_native)
		rc = export_all_binaries(profile, &all_stats, &finder, options, err);
	else if (!rc)
		rc = write_native(profile, &all_stats, options, err);
	bm_debuginfod_free(&finder.debuginfod);
	bm_vec_free(&all_stats);
	bm_elf_close(&file);
	return rc;
}

int bm_export_single_binary(const struct bm_profile *profile, const struct bm_export_options *options,
			    FILE *const *out, struct bm_error *err)
{
	if (options->format->is_native && !options->is_target)
		return bm_bmprof_write(profile, options->threads, *out, err);

	struct bm_export_target target;
	int rc = (options->is_target ? bm_export_target_open : bm_export_target_find)(&target, profile,
										      options, err);

	if (!rc && options->format->is_native) {
		rc = bm_bmprof_write(target.binary_profile.profile, options->threads, *out, err);
	} else if (!rc) {
		rc = bm_export_check_bolt_output(&target.file, options, err);
		rc = rc ?: options->format->write(&target.binary_profile, out, err);
		if (!rc)
			warn_if_few_branches(&target.binary_profile, options);
	}
	bm_export_target_close(&target);
	return rc;
}

int bm_export_comparison(const struct bm_profile *before_profile, const struct bm_export_options *before,
			 const struct bm_profile *after_profile, const struct bm_export_options *after,
			 struct bm_error *err)
{
	struct bm_export_target targets[2] = {};
	const struct bm_binary_profile *binaries[] = { &targets[0].binary_profile,
						       &targets[1].binary_profile };
	struct bm_atomic_file out = {};
	int rc = bm_export_target_open(&targets[0], before_profile, before, err);

	rc = rc ?: bm_export_target_open(&targets[1], after_profile, after, err);
	rc = rc ?: bm_atomic_file_open(&out, before->output_path, err);
	rc = rc ?: bm_heatmap_write_all(binaries, BM_COUNT(binaries), out.stream, err);
	rc = rc ?: bm_atomic_file_commit(&out, err);
	bm_atomic_file_discard(&out);
	for (size_t i = 0; i < BM_COUNT(targets); i++)
		bm_export_target_close(&targets[i]);
	return rc;
}
