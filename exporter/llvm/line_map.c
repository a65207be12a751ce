/* Builds a code map from debug information. */
#include "exporter/llvm/code_map.h"
#include "exporter/source/profile_builder.h"

/* Adds a frame for each instance in the instance with the ID parent_id, and for their descendants.
 * frame_positions maps an ID to 1 + the index of its frame. */
static bool add_frames(struct bm_llvm_code_map *map, const struct bm_source_profile *profile,
		       uint64_t parent_id, uint32_t parent, struct bm_hash_map *frame_positions)
{
	struct bm_rows instances = bm_source_get_rows(&profile->instances, parent_id);

	bm_vec_each(instance, &instances) {
		uint64_t id = bm_source_get_id(profile, instance);

		if (!bm_vec_push(&map->frames,
				 (struct bm_code_frame){ parent, (uint32_t)instance->instance.name,
							 .call_location = instance->instance.location }) ||
		    !bm_hash_map_put(frame_positions, id, map->frames.count) ||
		    !add_frames(map, profile, id, (uint32_t)map->frames.count - 1, frame_positions))
			return false;
	}
	return true;
}

/* Adds a site for each instruction in position. Without instructions, its first byte represents it. */
static bool add_sites(struct bm_llvm_code_map *map, const struct bm_disasm *disasm,
		      const struct bm_row *position, uint32_t frame)
{
	uint64_t start = position->position.start;
	const struct bm_function *function = bm_disasm_find_function(disasm, nullptr, start);
	const uint8_t *flags = bm_disasm_get_flags(disasm, function, start);
	uint64_t end = flags ? MIN(position->position.end, function->end) : start + 1;

	/* The positions of corrupt debug information can overlap. */
	if (map->sites.count && map->sites.items[map->sites.count - 1].address >= start)
		return true;
	for (uint64_t address = start; address < end; address++)
		if ((!flags || flags[address - start] & BM_BYTE_INSN) &&
		    !bm_vec_push(&map->sites, (struct bm_code_site){ address, position->count, frame,
								     (uint16_t)position->extra, true }))
			return false;
	return true;
}

static bool convert_profile(struct bm_llvm_code_map *map, const struct bm_source_profile *profile,
			    const struct bm_disasm *disasm, bool needs_sites)
{
	struct bm_hash_map frame_positions = {};
	bool ok = add_frames(map, profile, BM_SOURCE_ROOT, BM_LLVM_NONE, &frame_positions);

	bm_vec_each(position, &profile->positions) {
		uint32_t frame = (uint32_t)(bm_hash_map_get(&frame_positions, position->position.line) - 1);

		if (!ok || frame >= map->frames.count)
			continue;
		map->frames.items[frame].size += position->position.end - position->position.start;
		ok = !needs_sites || add_sites(map, disasm, position, frame);
	}
	bm_vec_each(entry, &profile->entries)
		ok = ok && bm_hash_map_put(&map->entry_names, entry->key[0], entry->key[1] + 1);
	bm_hash_map_free(&frame_positions);
	return ok && bm_code_map_index_sites(map);
}

int bm_code_map_read_lines(struct bm_llvm_code_map *map, const struct bm_binary_profile *binary,
			   const struct bm_address_counts *counts, struct bm_error *err)
{
	const struct bm_disasm *disasm = &counts->disasm;
	struct bm_source_profile profile;
	struct bm_rows ranges;

	*map = (struct bm_llvm_code_map){};
	if (!bm_rows_init(&ranges, disasm->functions.count))
		return bm_fail_memory(err);
	bm_vec_each(function, &disasm->functions)
		if (!function->is_stub && bm_disasm_get_body(disasm, function)->is_requested)
			bm_append_row(&ranges, .range = { function->start, function->end, 0 });

	int rc = bm_source_map_code(binary, &counts->traces.functions, &ranges, &profile, err);

	if (!rc && !convert_profile(map, &profile, disasm,
				    bm_source_detect_encoding(binary->file) != BM_ENCODING_PROBES))
		rc = bm_fail_memory(err);
	map->names = profile.names;
	profile.names = (bm_source_names){};
	bm_source_free(&profile);
	bm_rows_free(&ranges);
	return rc;
}
