#include "exporter/profile/binary_match.h"

#include "common/profile/binary_name.h"

#include <inttypes.h>

/* A binary with less than this fraction of the hottest binary's samples is probably only a launcher. */
constexpr double LAUNCHER_FRACTION_MAX = 0.01;

#define TARGET_HINT "to map the profile to it, pass it as --target"

/* From worst to best. */
enum match_quality {
	NO_MATCH,
	OTHER_BUILD, /* same name, different build ID */
	OTHER_CODE,  /* same build ID or name, different code ID */
	UNNAMED,     /* from a text input; matches any file */
	SAME_NAME,
	SAME_PATH,
	SAME_BUILD,
};

struct match_query {
	const struct bm_elf *file;
	const char *profiled_name;
	uint64_t code_id;    /* 0 also if no profiled binary has one */
	char path[PATH_MAX]; /* with symbolic links resolved */
};

static bool has_different_build_id(const struct bm_binary *binary, const struct bm_elf *file)
{
	return binary->build_id.size && file->build_id.size &&
	       !bm_build_id_equals(&binary->build_id, &file->build_id);
}

bool bm_match_is_unnamed(const struct bm_binary *binary)
{
	return binary->kind == BM_BINARY_ADDRESSES || (binary->kind == BM_BINARY_USER && !*binary->path);
}

bool bm_match_is_same_kernel(const struct bm_binary *a, const struct bm_binary *b)
{
	return a->kind == BM_BINARY_KERNEL && b->kind == BM_BINARY_KERNEL &&
	       !memcmp(a->build_id.bytes, b->build_id.bytes, BM_BUILD_ID_MAX);
}

static bool has_matching_name(const struct bm_binary *binary, const char *path)
{
	char module[NAME_MAX + 1], other[NAME_MAX + 1];

	if (binary->kind == BM_BINARY_KERNEL)
		return bm_name_is_kernel(path);
	if (binary->kind == BM_BINARY_MODULE && bm_name_parse_module(binary->path, module) &&
	    bm_name_parse_module(path, other))
		return !strcmp(module, other);
	return !strcmp(basename(binary->path), basename(path));
}

static enum match_quality compare_names_and_build_ids(const struct match_query *query,
						      const struct bm_binary *binary)
{
	bool is_same_build = bm_build_id_equals(&binary->build_id, &query->file->build_id);
	const char *name = basename(binary->path);

	if (bm_match_is_unnamed(binary))
		return has_different_build_id(binary, query->file) ? OTHER_BUILD : UNNAMED;
	if (query->profiled_name) {
		if (strcmp(query->profiled_name, binary->path) != 0 &&
		    strcmp(query->profiled_name, name) != 0)
			return NO_MATCH;
		return is_same_build ? SAME_BUILD : SAME_NAME;
	}
	if (is_same_build)
		return SAME_BUILD;
	if (!has_matching_name(binary, query->file->path) && !has_matching_name(binary, query->path))
		return NO_MATCH;
	if (has_different_build_id(binary, query->file))
		return OTHER_BUILD;
	return strcmp(binary->path, query->path) != 0 ? SAME_NAME : SAME_PATH;
}

static enum match_quality get_match_quality(const struct match_query *query, const struct bm_binary *binary)
{
	enum match_quality result = compare_names_and_build_ids(query, binary);

	if (result <= UNNAMED || !query->code_id || !binary->code_id)
		return result;
	if (binary->code_id != query->code_id)
		return OTHER_CODE;
	return has_different_build_id(binary, query->file) ? result : SAME_BUILD;
}

static int report_no_match(const struct match_query *query, enum match_quality best, struct bm_error *err)
{
	const struct bm_elf *file = query->file;
	char id[BM_BUILD_ID_TEXT_SIZE];

	bm_build_id_format(&file->build_id, id);
	if (best == OTHER_CODE)
		return bm_fail(
			err, -ENOENT,
			"%s: wrong binary: its code (code ID %016" PRIx64
			") is not the code that was profiled; it was rebuilt, or rewritten by a tool such as BOLT; " TARGET_HINT,
			file->path, query->code_id);
	if (best == OTHER_BUILD)
		return bm_fail(
			err, -ENOENT,
			"%s: wrong binary: its build ID is %s, and another build of it was profiled; " TARGET_HINT,
			file->path, id);
	if (query->profiled_name)
		return bm_fail(err, -ENOENT, "no samples in a binary named %s", query->profiled_name);
	return bm_fail(
		err, -ENOENT,
		"%s: no samples match its build ID (%s) or its name; if it ran under another name, use --profiled-name; if another build ran, use --target",
		file->path, *id ? id : "none");
}

static bool has_same_path(const struct bm_binary *a, const struct bm_binary *b)
{
	return a->kind == b->kind && (a->kind == BM_BINARY_KERNEL || !strcmp(a->path, b->path));
}

/* Returns whether a and b have one build ID or, both lacking one, one path. */
static bool has_same_key(const struct bm_binary *a, const struct bm_binary *b)
{
	if (a->build_id.size || b->build_id.size)
		return a->kind == b->kind && bm_build_id_equals(&a->build_id, &b->build_id);
	return has_same_path(a, b);
}

bool bm_match_has_conflicting_code(const bm_binary_stats_vec *all_stats, const struct bm_binary *binary,
				   uint64_t code_id)
{
	bm_vec_each(stats, all_stats)
		if (bm_code_id_conflicts(stats->binary->code_id, code_id) &&
		    has_same_key(stats->binary, binary))
			return true;
	return false;
}

bool bm_match_is_same_code(const bm_binary_stats_vec *all_stats, const struct bm_binary *a,
			   const struct bm_binary *b)
{
	if (a == b || a->kind == BM_BINARY_KERNEL)
		return a == b || bm_match_is_same_kernel(a, b);
	return (!a->code_id || !b->code_id) && a->build_id.size && has_same_key(a, b) &&
	       !bm_match_has_conflicting_code(all_stats, a, a->code_id ?: b->code_id);
}

/* Returns whether binary, which has no IDs, has the path of identified, and no other build was profiled at
 * that path. */
static bool is_unidentified_duplicate(const struct bm_binary *binary, const struct bm_binary *identified,
				      const bm_binary_stats_vec *all_stats, const struct bm_logger *logger)
{
	if (binary->build_id.size || binary->code_id || !has_same_path(binary, identified))
		return false;
	bm_vec_each(stats, all_stats) {
		const struct bm_binary *other = stats->binary;

		if (other->build_id.size && has_same_path(other, binary) &&
		    !bm_build_id_equals(&other->build_id, &identified->build_id)) {
			bm_warn(logger,
				"%s: samples without a build ID are skipped, because several builds of it were profiled",
				binary->path);
			return false;
		}
	}
	return true;
}

static bool has_multiple_builds(const bm_binary_stats_vec *matches)
{
	const struct bm_build_id *id = nullptr;
	uint64_t code_id = 0;

	bm_vec_each(stats, matches) {
		if (bm_code_id_conflicts(code_id, stats->binary->code_id))
			return true;
		if (!code_id)
			code_id = stats->binary->code_id;
		if (!stats->binary->build_id.size)
			continue;
		if (id && !bm_build_id_equals(id, &stats->binary->build_id))
			return true;
		id = &stats->binary->build_id;
	}
	return false;
}

static double get_sample_weight(const struct bm_binary_stats *stats)
{
	return (double)stats->taken_branches + (double)stats->ip_samples;
}

static void warn_if_launcher(const bm_binary_stats_vec *all_stats, const bm_binary_stats_vec *matches,
			     const struct bm_elf *file, const struct bm_logger *logger)
{
	const struct bm_binary_stats *hottest = nullptr;
	double matched_weight = 0;

	bm_vec_each(stats, matches) {
		if (stats->binary->kind != BM_BINARY_USER)
			return;
		matched_weight += get_sample_weight(stats);
	}
	bm_vec_each(stats, all_stats)
		if (stats->binary->kind == BM_BINARY_USER && !bm_match_is_unnamed(stats->binary) &&
		    (!hottest || get_sample_weight(stats) > get_sample_weight(hottest)))
			hottest = stats;
	if (hottest && matched_weight < LAUNCHER_FRACTION_MAX * get_sample_weight(hottest))
		bm_warn(logger, "%s has almost none of the samples; the hottest binary is %s", file->path,
			hottest->binary->path);
}

int bm_match_binaries(const struct bm_profile *profile, const bm_binary_stats_vec *all_stats,
		      const struct bm_elf *file, const char *profiled_name, const struct bm_logger *logger,
		      bm_binary_stats_vec *matches, struct bm_error *err)
{
	struct match_query query = { .file = file, .profiled_name = profiled_name };
	const struct bm_binary *first = nullptr;
	enum match_quality best = NO_MATCH;
	bool is_ambiguous = false;
	int rc = 0;

	if (!realpath(file->path, query.path))
		return bm_fail_errno(err, "%s: cannot read", file->path);
	bm_vec_each(stats, all_stats) {
		if (stats->binary->code_id) {
			query.code_id = bm_elf_compute_code_id(file);
			break;
		}
	}
	bm_vec_each(stats, all_stats) {
		enum match_quality quality = get_match_quality(&query, stats->binary);

		if (quality > best ||
		    (quality && quality == best && stats->binary->code_id && !first->code_id)) {
			best = quality;
			first = stats->binary;
		}
	}
	if (best <= OTHER_CODE) {
		rc = report_no_match(&query, best, err);
		bm_error_list_binaries(profile, all_stats, err);
		return rc;
	}
	bm_vec_each(stats, all_stats) {
		const struct bm_binary *binary = stats->binary;
		enum match_quality quality = get_match_quality(&query, binary);

		if (quality == OTHER_CODE ||
		    (quality == OTHER_BUILD && (best == UNNAMED || bm_match_is_unnamed(binary))))
			bm_warn(logger, "%s: the samples of another build are skipped", file->path);
		if (quality != best && quality != UNNAMED &&
		    !(best == SAME_BUILD && is_unidentified_duplicate(binary, first, all_stats, logger)))
			continue;
		if (!binary->code_id && first->code_id &&
		    bm_match_has_conflicting_code(all_stats, binary, query.code_id)) {
			bm_warn(logger,
				"%s: samples without a code ID are skipped, because several builds of it were profiled",
				binary->path);
			continue;
		}
		if (!bm_vec_push(matches, *stats))
			return bm_fail_memory(err);
		if (best != SAME_BUILD && quality != UNNAMED && binary != first)
			is_ambiguous |= !bm_match_is_same_kernel(binary, first);
	}
	if (is_ambiguous)
		rc = bm_fail(
			err, -EINVAL,
			"%s: several profiled binaries have this name; select one by its full path with --profiled-name",
			file->path);
	else if (has_multiple_builds(matches))
		rc = bm_fail(err, -EINVAL,
			     "%s: the inputs contain several builds, and the file has no ID that selects one",
			     file->path);
	if (rc) {
		bm_error_list_binaries(profile, matches, err);
		return rc;
	}
	if (has_different_build_id(first, file))
		bm_warn(logger, "%s and the profiled %s have different build IDs", file->path, first->path);
	warn_if_launcher(all_stats, matches, file, logger);
	return 0;
}
