#include "exporter/source/source_profile.h"

struct bm_source_profile bm_source_slice(const struct bm_source_profile *profile,
					 const struct bm_row *function)
{
	struct bm_source_profile part = *profile;
	uint64_t start = bm_source_get_id(profile, function) & ~BM_SOURCE_LOW_BITS,
		 end = start + BM_SOURCE_LOW_BITS + 1;

	part.instances = bm_rows_find_range(&profile->instances, start, end);
	part.lines = bm_rows_find_range(&profile->lines, start, end);
	part.targets = bm_rows_find_range(&profile->targets, start, end);
	return part;
}

void bm_source_free_names(bm_source_names *names)
{
	bm_vec_each(name, names) {
		free(name->text);
		free(name->file);
	}
	bm_vec_free(names);
}

void bm_source_free(struct bm_source_profile *profile)
{
	bm_source_free_names(&profile->names);
	bm_rows_free(&profile->instances);
	bm_rows_free(&profile->lines);
	bm_rows_free(&profile->targets);
	bm_rows_free(&profile->entries);
	bm_rows_free(&profile->positions);
	bm_rows_free(&profile->frames);
}
