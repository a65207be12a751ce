#include "exporter/target/profiled_builds.h"

#include "exporter/profile/binary_match.h"

#include <ctype.h>

/* A file with another name is a candidate if the target defines functions for this share of its code. */
constexpr double SHARED_CODE_MIN = 0.3;

struct build_search {
	const struct bm_profile *profile;
	const struct bm_elf *target;
	const struct bm_export_options *options;
	struct bm_binary_finder finder;
	bm_binary_stats_vec all_stats, remaining; /* remaining belong to no build yet */
	bm_profiled_builds *builds;
};

static void free_build(struct bm_profiled_build *build)
{
	bm_elf_close(&build->file);
	bm_vec_free(&build->matches);
	free(build->error);
}

void bm_profiled_builds_free(bm_profiled_builds *builds)
{
	bm_vec_each(build, builds)
		free_build(build);
	bm_vec_free(builds);
}

/* Removes from stats_list the binaries that are, or with keeps_others are not, in others. */
static void filter_binaries(bm_binary_stats_vec *stats_list, const bm_binary_stats_vec *others,
			    bool keeps_others)
{
	size_t kept_count = 0;

	bm_vec_each(stats, stats_list) {
		bool is_listed = false;

		bm_vec_each(other, others)
			is_listed |= other->number == stats->number;
		if (is_listed == keeps_others)
			stats_list->items[kept_count++] = *stats;
	}
	stats_list->count = kept_count;
}

/* Takes ownership of build. Keeps it if rc is 0 and no earlier build has all its binaries. */
static int add_build(struct build_search *search, struct bm_profiled_build *build, int rc,
		     struct bm_error *err)
{
	filter_binaries(&build->matches, &search->remaining, true);
	if (!rc && build->matches.count) {
		filter_binaries(&search->remaining, &build->matches, false);
		if (bm_vec_push(search->builds, *build))
			return 0;
		rc = bm_fail_memory(err);
	}
	free_build(build);
	return rc;
}

static bool is_target_file(const struct build_search *search, const struct bm_elf *file)
{
	const struct bm_cursor *a = &search->target->image, *b = &file->image;

	return a->remaining == b->remaining && !memcmp(a->pos, b->pos, a->remaining);
}

static int add_explicit_build(struct build_search *search, const char *path, struct bm_error *err)
{
	struct bm_profiled_build build = { .is_explicit = true };
	int rc = bm_elf_open(&build.file, path, err);

	rc = rc
		     ?: bm_match_binaries(search->profile, &search->all_stats, &build.file,
					  search->options->profiled_name, nullptr, &build.matches, err);
	build.is_target = !rc && is_target_file(search, &build.file);
	if (build.is_target)
		bm_elf_close(&build.file);
	else
		rc = rc ?: bm_finder_attach_debug_files(&search->finder, &build.file, err);
	return add_build(search, &build, rc, err);
}

/* Fails with -ESTALE if no ID identifies binary as the target, and its file is found and is another one. */
static int check_other_file(struct build_search *search, const struct bm_binary *binary, struct bm_error *err)
{
	struct bm_elf file;

	if (binary->code_id || bm_build_id_equals(&binary->build_id, &search->target->build_id) ||
	    bm_match_is_unnamed(binary))
		return 0;

	int rc = bm_finder_open_binary(&search->finder, binary, &file, err);
	bool is_other = !rc && !is_target_file(search, &file);

	bm_elf_close(&file);
	if (rc == -ENOMEM)
		return rc;
	return is_other ? -ESTALE : 0;
}

static int add_target_build(struct build_search *search, struct bm_error *err)
{
	struct bm_profiled_build build = { .is_target = true };
	int rc = bm_match_binaries(search->profile, &search->remaining, search->target, nullptr, nullptr,
				   &build.matches, err);

	/* Every release has the same file name, so that alone does not show that the target ran. */
	if (!rc)
		rc = check_other_file(search, build.matches.items->binary, err);
	rc = add_build(search, &build, rc, err);
	return rc == -ENOMEM ? rc : 0;
}

/* Returns the length of name without its extensions and a trailing version, as in "app-1.2.bolt". */
static size_t get_stem_length(const char *name)
{
	size_t length = strcspn(name, ".");

	while (length && (isdigit((unsigned char)name[length - 1]) || strchr("-_", name[length - 1])))
		length--;
	return length ?: strlen(name);
}

static bool has_same_stem(const char *path, const char *other_path)
{
	const char *name = basename(path), *other = basename(other_path);
	size_t length = get_stem_length(name);

	return length == get_stem_length(other) && !strncmp(name, other, length);
}

/* Returns whether binary is named like the target, or like one of the first known_count builds when it ran.
 */
static bool has_known_stem(const struct build_search *search, const struct bm_binary *binary,
			   size_t known_count)
{
	for (size_t i = 0; i < known_count; i++)
		if (has_same_stem(binary->path, search->builds->items[i].matches.items->binary->path))
			return true;
	return has_same_stem(binary->path, search->target->path);
}

static int read_names(const struct bm_elf *file, struct bm_hash_map *names, struct bm_error *err)
{
	bm_symbols symbols = {};
	int rc = bm_symbols_read(file, true, &symbols, err);

	bm_vec_each(symbol, &symbols)
		if (!rc &&
		    !bm_hash_map_put(names, bm_hash_base_name(symbol->name, BM_SUFFIXES_BUILD_SPECIFIC), 1))
			rc = bm_fail_memory(err);
	bm_vec_free(&symbols);
	return rc;
}

/* Fails with -ESTALE unless enough of the code of file has one of names. */
static int check_names(const struct bm_elf *file, const struct bm_hash_map *names, struct bm_error *err)
{
	bm_symbols symbols = {};
	double size = 0, shared_size = 0;
	int rc = bm_symbols_read(file, true, &symbols, err);

	bm_vec_each(symbol, &symbols) {
		size += (double)symbol->size;
		shared_size +=
			bm_hash_map_get(names, bm_hash_base_name(symbol->name, BM_SUFFIXES_BUILD_SPECIFIC))
				? (double)symbol->size
				: 0;
	}
	bm_vec_free(&symbols);
	return rc ?: shared_size > SHARED_CODE_MIN * size ? 0 : -ESTALE;
}

/* Searches for the file of stats. With names, adds the build only if that file passes check_names(). */
static int add_found_build(struct build_search *search, const struct bm_binary_stats *stats,
			   const struct bm_hash_map *names, struct bm_error *err)
{
	struct bm_profiled_build build = {};
	int rc = 0;

	bm_vec_each(other, &search->remaining)
		if (bm_match_is_same_code(&search->all_stats, other->binary, stats->binary) &&
		    !bm_vec_push(&build.matches, *other))
			rc = bm_fail_memory(err);
	if (!rc && build.matches.count)
		rc = bm_finder_open_binary(&search->finder, stats->binary, &build.file, err);
	if (!rc && build.matches.count && names)
		rc = check_names(&build.file, names, err);
	if (rc && rc != -ENOMEM && !names)
		rc = (build.error = strdup(err->message)) ? 0 : bm_fail_memory(err);
	rc = add_build(search, &build, rc, err);
	return rc == -ENOMEM ? rc : 0;
}

static int add_found_builds(struct build_search *search, struct bm_error *err)
{
	struct bm_hash_map names = {};
	size_t known_count = search->builds->count;
	int rc = 0;

	bm_vec_each(stats, &search->all_stats)
		if (!rc && stats->binary->kind == BM_BINARY_USER &&
		    has_known_stem(search, stats->binary, known_count))
			rc = add_found_build(search, stats, nullptr, err);
	if (rc || search->builds->count)
		return rc;
	rc = read_names(search->target, &names, err);
	bm_vec_each(stats, &search->all_stats)
		if (!rc && !bm_match_is_unnamed(stats->binary))
			rc = add_found_build(search, stats, &names, err);
	bm_hash_map_free(&names);
	return rc;
}

int bm_profiled_builds_find(bm_profiled_builds *builds, const struct bm_profile *profile,
			    const struct bm_elf *target, const struct bm_export_options *options,
			    struct bm_error *err)
{
	struct build_search search = { profile, target, options, bm_export_make_finder(options),
				       .builds = builds };
	int rc = bm_binary_stats_collect(profile, &search.all_stats, err);

	if (!rc && !bm_vec_append(&search.remaining, search.all_stats.items, search.all_stats.count))
		rc = bm_fail_memory(err);
	for (size_t i = 0; !rc && i < options->profiled_paths.count; i++)
		rc = add_explicit_build(&search, options->profiled_paths.items[i], err);
	rc = rc ?: add_target_build(&search, err) ?: add_found_builds(&search, err);
	if (!rc && !builds->count) {
		rc = bm_fail(
			err, -ENOENT,
			"%s: no profiled binary was recognized as a build of this program; name the binary that ran with -b",
			target->path);
		bm_error_list_binaries(profile, &search.all_stats, err);
	}
	bm_debuginfod_free(&search.finder.debuginfod);
	bm_vec_free(&search.remaining);
	bm_vec_free(&search.all_stats);
	return rc;
}
