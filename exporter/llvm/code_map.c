#include "exporter/llvm/code_map.h"

bool bm_code_map_index_sites(struct bm_llvm_code_map *map)
{
	if (!bm_rows_init(&map->locations, map->sites.count))
		return false;
	bm_vec_each(site, &map->sites)
		if (site == map->sites.items || site[-1].frame != site->frame ||
		    site[-1].location != site->location)
			bm_append_row(&map->locations, .line = { site->frame, site->location, 0 });
	bm_rows_combine(&map->locations, 1);
	return bm_range_index_init(&map->site_index, &map->sites, address);
}

void bm_code_map_free(struct bm_llvm_code_map *map)
{
	bm_source_free_names(&map->names);
	bm_vec_free(&map->frames);
	bm_vec_free(&map->sites);
	bm_range_index_free(&map->site_index);
	bm_rows_free(&map->locations);
	bm_hash_map_free(&map->entry_names);
	*map = (struct bm_llvm_code_map){};
}

const struct bm_code_site *bm_code_map_find_call(const struct bm_llvm_code_map *map, uint64_t address)
{
	for (size_t i = bm_code_map_find_site(map, address);
	     i < map->sites.count && map->sites.items[i].address == address; i++)
		if (map->sites.items[i].is_call)
			return &map->sites.items[i];
	return nullptr;
}

uint64_t bm_code_get_function_key(const struct bm_function *function)
{
	if (!function)
		return 0;
	return (function->name ? bm_hash_base_name(function->name, BM_SUFFIXES_FRAGMENT) : function->start)
		       ?: 1;
}
