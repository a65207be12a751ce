#include "exporter/lookup/archive_search.h"

#include "common/atomic_file.h"
#include "common/profile/identity.h"
#include "common/util.h"

#include <unistd.h>

struct archive_candidate {
	const char *location;
	struct bm_archive_entry entry;
	bool is_preferred;
};

typedef BM_VEC(struct archive_candidate) archive_candidates;

/* Orders the entries of one location. A known variant comes first, and a larger file is more complete. */
static int compare_entries(const void *left, const void *right)
{
	const struct bm_archive_entry *a = left, *b = right;

	return bm_compare_u64(b->key.variant, a->key.variant) ?: bm_compare_u64(b->size, a->size) ?: bm_compare_u64(a->checksum, b->checksum) ?: strcmp(a->name, b->name);
}

static int skip_error(const struct bm_archive_query *query, int rc, const struct bm_error *err)
{
	if (rc && rc != -ENOMEM)
		bm_warn(query->logger, "skipped in the archive: %s", err->message);
	return rc == -ENOMEM ? rc : 0;
}

static int list_candidates(const struct bm_archives *archives, const char *location,
			   const struct bm_archive_query *query, archive_candidates *candidates,
			   struct bm_error *err)
{
	bm_archive_entries entries = {};
	int rc = skip_error(
		query, archives->list_entries(archives->context, location, &query->key, &entries, err), err);

	bm_vec_sort(&entries, compare_entries);
	bm_vec_each(entry, &entries) {
		bool is_preferred = query->prefers_dwarf ? entry->has_dwarf : entry->has_symbols;

		if (!bm_vec_push(candidates, (struct archive_candidate){ location, *entry, is_preferred }))
			rc = bm_fail_memory(err);
	}
	bm_vec_free(&entries);
	return rc;
}

/* Fails if candidates are binaries with different code, such as the input and an output of BOLT. */
static int check_unique(const archive_candidates *candidates, struct bm_error *err)
{
	uint64_t code_id = 0;
	size_t build_count = 0;

	bm_error_set(err, "the archive has several builds with its build ID:");
	bm_vec_each(candidate, candidates) {
		const struct bm_archive_key *key = &candidate->entry.key;
		char id[BM_IDENTITY_TEXT_SIZE];

		if (key->kind != BM_ARCHIVE_BINARY || !key->variant || key->variant == code_id)
			continue;
		code_id = key->variant;
		build_count++;
		bm_error_add_line(err, "  %s (%s)",
				  bm_identity_format(&(struct bm_identity){ key->build_id, code_id }, id),
				  candidate->entry.name);
	}
	return build_count > 1 ? -ENOTUNIQ : 0;
}

static int open_candidate(const struct bm_archives *archives, const struct bm_archive_query *query,
			  const struct archive_candidate *candidate, struct bm_elf *file,
			  struct bm_error *err)
{
	struct bm_archive_file archived;
	int rc = archives->fetch_file(archives->context, candidate->location, &candidate->entry, &archived,
				      err);

	if (rc || archived.download_fd < 0)
		return rc ?: query->open_file(query->context, archived.path, file, err);

	struct bm_fd_path fd_path = bm_get_fd_path(archived.download_fd);

	rc = query->open_file(query->context, fd_path.text, file, err);
	close(archived.download_fd);
	/* Messages name the object, and not the descriptor. */
	if (rc && bm_starts_with(err->message, fd_path.text))
		bm_error_set(err, "%s%s", archived.path, err->message + strlen(fd_path.text));
	if (rc)
		return rc;

	char *path = strdup(archived.path);

	if (!path)
		return bm_fail_memory(err);
	free(file->path);
	file->path = path;
	return 0;
}

/* Tries the candidates with this value of is_preferred, until file is open. Returns 0 or -ENOMEM. */
static int open_first_candidate(const struct bm_archives *archives, const struct bm_archive_query *query,
				const archive_candidates *candidates, bool is_preferred, struct bm_elf *file,
				struct bm_error *err)
{
	bm_vec_each(candidate, candidates) {
		if (file->elf || candidate->is_preferred != is_preferred)
			continue;

		int rc = open_candidate(archives, query, candidate, file, err);

		if (rc)
			bm_elf_close(file);
		if (skip_error(query, rc, err))
			return rc;
	}
	return 0;
}

int bm_archives_open_file(const struct bm_archives *archives, const struct bm_archive_query *query,
			  struct bm_elf *file, struct bm_error *err)
{
	archive_candidates candidates = {};
	int rc = 0;

	*file = (struct bm_elf){};
	if (!query->key.build_id.size && !query->key.variant)
		return -ENOENT;
	/* A later archive is listed only if the earlier ones have no preferred file. */
	for (size_t i = 0; !rc && !file->elf && i < archives->count; i++) {
		size_t first_new = candidates.count;

		rc = list_candidates(archives, archives->locations[i], query, &candidates, err);
		if (rc || first_new == candidates.count)
			continue;

		archive_candidates added = { candidates.items + first_new,
					     .count = candidates.count - first_new };

		rc = check_unique(&candidates, err)
			     ?: open_first_candidate(archives, query, &added, true, file, err);
	}
	if (!rc && !query->needs_sections)
		rc = open_first_candidate(archives, query, &candidates, false, file, err);
	bm_vec_free(&candidates);
	return rc || file->elf ? rc : -ENOENT;
}
