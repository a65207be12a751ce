#include "exporter/llvm/inline_sizes.h"

/* Returns the hash of the inline stack with the hash stack, when it is inlined at location of caller. */
static uint64_t hash_caller(uint64_t stack, uint64_t location, const struct bm_source_name *caller)
{
	return bm_hash_u64(bm_hash_u64(stack) + location) ^ caller->hash;
}

/* Fills rows, which have capacity for all frames, with the hash of each inline stack and of its innermost
 * name, and the size to add. */
static void collect_sizes(const struct bm_inline_sizes *sizes, const struct bm_llvm_code_map *map,
			  struct bm_rows *rows)
{
	bm_vec_each(frame, &map->frames) {
		const struct bm_code_frame *outer = frame;
		uint64_t name = map->names.items[frame->name].hash, stack = name;

		for (; outer->parent != BM_LLVM_NONE; outer = &map->frames.items[outer->parent])
			stack = hash_caller(stack, outer->call_location,
					    &map->names.items[map->frames.items[outer->parent].name]);

		bool is_measured = bm_hash_map_get(&sizes->by_stack, map->names.items[outer->name].hash);

		if (!bm_hash_map_get(&sizes->by_stack, stack))
			bm_append_row(rows, .key = { stack, name }, .count = is_measured ? 0 : frame->size);
	}
	bm_rows_combine(rows, 1);
}

bool bm_inline_sizes_add(struct bm_inline_sizes *sizes, const struct bm_llvm_code_map *map)
{
	struct bm_rows rows;
	bool ok = bm_rows_init(&rows, map->frames.count);

	if (ok)
		collect_sizes(sizes, map, &rows);
	bm_vec_each(row, &rows)
		ok = ok && bm_hash_map_put(&sizes->by_stack, row->key[0], row->count + 1) &&
		     bm_hash_map_put(&sizes->by_name, row->key[1],
				     MAX(bm_hash_map_get(&sizes->by_name, row->key[1]), row->count + 1));
	bm_rows_free(&rows);
	return ok;
}

void bm_inline_sizes_free(struct bm_inline_sizes *sizes)
{
	bm_hash_map_free(&sizes->by_stack);
	bm_hash_map_free(&sizes->by_name);
}

uint64_t bm_inline_sizes_get(const struct bm_inline_sizes *sizes, const struct bm_profile_tree *tree,
			     uint32_t node)
{
	const struct bm_source_name *names = tree->map->names.items;
	const struct bm_tree_node *outer = &tree->nodes.items[node];
	uint64_t stack = names[outer->name].hash;
	uint64_t value = bm_hash_map_get(&sizes->by_stack, stack) ?: bm_hash_map_get(&sizes->by_name, stack);

	for (; outer->parent != BM_TREE_ROOT; outer = &tree->nodes.items[outer->parent]) {
		stack = hash_caller(stack, outer->call_location,
				    &names[tree->nodes.items[outer->parent].name]);
		value = bm_hash_map_get(&sizes->by_stack, stack) ?: value;
	}
	return value ? value - 1 : 0;
}
