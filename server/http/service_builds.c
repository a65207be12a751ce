#include "server/http/service_builds.h"

#include "common/profile/binary_stats.h"
#include "common/profile/identity.h"
#include "common/util.h"
#include "server/http/binary_listing.h"

#include <inttypes.h>
#include <xxhash.h>

static constexpr size_t LISTED_ITEMS_MAX = 20;

struct name_search {
	const char *store_directory, *file_name;
	struct bm_hash_map listed_names; /* by hash */
	size_t listed_count;
	struct bm_error *err;
};

static void list_name(struct name_search *search, const char *name)
{
	uint64_t hash = XXH3_64bits(name, strlen(name));

	if (search->listed_count > LISTED_ITEMS_MAX || bm_hash_map_get(&search->listed_names, hash) ||
	    !bm_hash_map_put(&search->listed_names, hash, 1))
		return;
	if (++search->listed_count > LISTED_ITEMS_MAX)
		bm_error_add_line(search->err, "and more, which /binaries lists");
	else
		bm_error_add_line(search->err, "%.100s", name);
}

static bool has_file_name(struct name_search *search, const struct bm_window *window)
{
	struct bm_profile *header = bm_listing_read_header(search->store_directory, window);
	bool is_match = false;

	for (size_t number = 1; header && number < header->binaries.count; number++) {
		const char *name = basename(header->binaries.items[number].path);

		is_match |= !strcmp(name, search->file_name);
		list_name(search, name);
	}
	bm_profile_free(header);
	return is_match;
}

int bm_service_select_windows(const char *store_directory, const char *file_name, bm_windows *windows,
			      struct bm_error *err)
{
	struct name_search search = { store_directory, file_name, .err = err };
	struct bm_window *items = windows->items;
	size_t kept_count = 0;

	bm_error_set(err, "no binary of the selected windows has the file name \"%.100s\"; the names are:",
		     file_name);
	/* A whole key is kept, so that the merge reports a window whose header is corrupt. */
	for (size_t first = 0, end = 0; first < windows->count; first = end) {
		bool is_match = false;

		for (; end < windows->count && !strcmp(items[end].key, items[first].key); end++)
			is_match = is_match || (strcmp(items[end].key, BM_WINDOW_REST) != 0 &&
						has_file_name(&search, &items[end]));
		for (size_t i = first; is_match && i < end; i++)
			items[kept_count++] = items[i];
	}
	windows->count = kept_count;
	bm_hash_map_free(&search.listed_names);
	return kept_count ? 0 : -ENOENT;
}

static bool is_same_build(const struct bm_binary *a, const struct bm_binary *b)
{
	if (bm_code_id_conflicts(a->code_id, b->code_id))
		return false;
	if (a->build_id.size || b->build_id.size)
		return bm_build_id_equals(&a->build_id, &b->build_id);
	return (a->code_id && b->code_id) || !strcmp(a->path, b->path);
}

static void list_builds(const bm_binary_stats_vec *builds, struct bm_error *err)
{
	bm_error_set(
		err,
		"the selected windows have several builds; pass target=ID to map them all to one build, or select one with since, until or host:");
	for (size_t i = 0; i < MIN(builds->count, LISTED_ITEMS_MAX); i++) {
		const struct bm_binary *binary = builds->items[i].binary;
		char id[BM_IDENTITY_TEXT_SIZE];

		bm_error_add_line(
			err, "%s %.100s: %" PRIu64 " taken branches, %" PRIu64 " IP samples",
			bm_identity_format(&(struct bm_identity){ binary->build_id, binary->code_id }, id),
			binary->path, bm_get_measured_branches(&builds->items[i]),
			bm_get_measured_samples(&builds->items[i]));
	}
	if (builds->count > LISTED_ITEMS_MAX)
		bm_error_add_line(err, "and %zu more", builds->count - LISTED_ITEMS_MAX);
}

int bm_service_check_single_build(const struct bm_profile *profile, struct bm_error *err)
{
	bm_binary_stats_vec builds = {};
	int rc = bm_binary_stats_collect(profile, &builds, err);

	/* The reference is the first binary with a code ID, or else the previous one. */
	for (size_t i = 1, reference = 0; !rc && i < builds.count; i++) {
		if (!is_same_build(builds.items[reference].binary, builds.items[i].binary))
			rc = -ENOTUNIQ;
		if (!builds.items[reference].binary->code_id)
			reference = i;
	}
	if (rc == -ENOTUNIQ)
		list_builds(&builds, err);
	bm_vec_free(&builds);
	return rc;
}
