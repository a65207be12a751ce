/* LLVM numbers a block's probe and then its calls consecutively. So the index of a merged call is the one
 * after that of the last probe before it, and the binary has no probe with that index. */
#include "exporter/llvm/merged_calls.h"

#include "exporter/source/call_path.h"

constexpr int SEARCH_STEPS_MAX = 32;

/* The values of probe_restorer.frame_probes. 0 means that the frame has no such probe. */
enum {
	PROBE_IN_CODE = 1,
	PROBE_INLINED
};

struct probe_restorer {
	struct bm_llvm_code_map *map;
	struct bm_call_path_finder path_finder;
	BM_VEC(struct bm_code_site) sites; /* restored, and sorted by address */

	/* These are filled at the first merged call. */
	struct bm_hash_map frame_probes; /* keyed by frame and index */
	struct bm_hash_map block_probes; /* set of name and index, over all frames */
	uint32_t *max_indices;		 /* for each name, over all frames */
};

static uint64_t make_key(uint32_t owner, uint32_t index)
{
	return (uint64_t)(owner + 1) << 32 | index;
}

static bool add_probe(struct probe_restorer *restorer, uint32_t frame, uint64_t location, uint64_t state,
		      bool is_block)
{
	uint32_t index = bm_source_get_offset(location), name = restorer->map->frames.items[frame].name;

	restorer->max_indices[name] = MAX(restorer->max_indices[name], index);
	return bm_hash_map_put(&restorer->frame_probes, make_key(frame, index), state) &&
	       (!is_block || bm_hash_map_put(&restorer->block_probes, make_key(name, index), 1));
}

static bool load_probes(struct probe_restorer *restorer)
{
	const struct bm_llvm_code_map *map = restorer->map;

	if (restorer->max_indices)
		return true;
	restorer->max_indices = calloc(map->names.count + 1, sizeof(*restorer->max_indices));

	bool ok = restorer->max_indices;

	bm_vec_each(frame, &map->frames)
		ok = ok && (frame->parent == BM_LLVM_NONE ||
			    add_probe(restorer, frame->parent, frame->call_location, PROBE_INLINED, false));
	bm_vec_each(site, &map->sites)
		ok = ok && add_probe(restorer, site->frame, site->location, PROBE_IN_CODE, !site->is_call);
	return ok;
}

/* Returns whether the missing probe index of frame is probably that of a call. If LLVM replaced the branch
 * between two merged calls by a select, four probes in a row are missing, and the first is that of a block.
 */
static bool is_call_probe(const struct probe_restorer *restorer, uint32_t frame, uint32_t index)
{
	uint32_t name = restorer->map->frames.items[frame].name;

	for (uint32_t distance = 0; distance < 4; distance++)
		if (bm_hash_map_get(&restorer->frame_probes, make_key(frame, index + distance)) ||
		    bm_hash_map_get(&restorer->block_probes, make_key(name, index + distance)))
			return distance > 0;
	return false;
}

/* Sets the frame and location of call to the missing call probe that follows site, and returns whether there
 * is one. The last probe of an inlined function is followed by the probe after its call. Inlined calls are
 * skipped, because their probes are in no particular order. */
static bool find_missing_successor(const struct probe_restorer *restorer, const struct bm_code_site *site,
				   struct bm_code_site *call)
{
	uint32_t frame_index = site->frame, index = bm_source_get_offset(site->location);

	for (int step = 0; step < SEARCH_STEPS_MAX && frame_index != BM_LLVM_NONE; step++) {
		const struct bm_code_frame *frame = &restorer->map->frames.items[frame_index];

		if (index >= restorer->max_indices[frame->name]) {
			index = bm_source_get_offset(frame->call_location);
			frame_index = frame->parent;
			continue;
		}
		if (bm_hash_map_get(&restorer->frame_probes, make_key(frame_index, ++index)) == PROBE_INLINED)
			continue;
		call->frame = frame_index;
		call->location = bm_source_make_location(index, 0);
		return is_call_probe(restorer, frame_index, index);
	}
	return false;
}

static bool restore_probe(struct probe_restorer *restorer, const struct bm_call_path *path)
{
	const struct bm_llvm_code_map *map = restorer->map;

	for (size_t i = 0; i < path->length; i++) {
		size_t first = bm_code_map_find_site(map, path->addresses[i]),
		       end = bm_code_map_find_site(map, path->addresses[i] + 1);
		struct bm_code_site call = { path->addresses[0], .factor = 1, .is_call = true };

		if (first < end && !load_probes(restorer))
			return false;
		for (size_t j = end; j > first && end - j < SEARCH_STEPS_MAX; j--)
			if (find_missing_successor(restorer, &map->sites.items[j - 1], &call))
				return bm_vec_push(&restorer->sites, call);
	}
	return true;
}

/* Merges the restored sites into the map, each after the other sites at its address. */
static bool insert_sites(struct probe_restorer *restorer)
{
	struct bm_llvm_code_map *map = restorer->map;
	size_t old_count = map->sites.count, new_count = restorer->sites.count;

	if (!bm_vec_reserve(&map->sites, new_count))
		return false;
	map->sites.count += new_count;
	while (new_count) {
		struct bm_code_site *slot = &map->sites.items[old_count + new_count - 1];

		if (old_count &&
		    map->sites.items[old_count - 1].address > restorer->sites.items[new_count - 1].address)
			*slot = map->sites.items[--old_count];
		else
			*slot = restorer->sites.items[--new_count];
	}
	bm_range_index_free(&map->site_index);
	bm_rows_free(&map->locations);
	return bm_code_map_index_sites(map);
}

bool bm_code_map_restore_call_probes(struct bm_llvm_code_map *map, const struct bm_address_counts *counts)
{
	struct probe_restorer restorer = { .map = map };
	uint64_t previous_source = 0;
	bool ok = true;

	bm_vec_each(branch, &counts->branches) {
		uint64_t source = branch->branch.source;
		struct bm_call_path path;

		if (!ok || source == previous_source ||
		    bm_code_map_get_callee(map, branch->branch.target) == BM_LLVM_NONE ||
		    bm_code_map_find_call(map, source))
			continue;
		previous_source = source;
		ok = bm_call_path_find(&restorer.path_finder, counts, source, &path) &&
		     restore_probe(&restorer, &path);
	}
	ok = ok && (!restorer.sites.count || insert_sites(&restorer));
	bm_call_path_finder_free(&restorer.path_finder);
	bm_hash_map_free(&restorer.frame_probes);
	bm_hash_map_free(&restorer.block_probes);
	free(restorer.max_indices);
	bm_vec_free(&restorer.sites);
	return ok;
}
