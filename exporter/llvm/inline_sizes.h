/* inline_sizes.h: the size that each function had in each inline stack of the profiled build. */
#pragma once
#include "exporter/llvm/profile_tree.h"

/* Both maps hold 1 + a size in bytes. A zeroed table is empty. */
struct bm_inline_sizes {
	struct bm_hash_map by_stack; /* by a hash of the inline stack, innermost function first */
	struct bm_hash_map by_name;  /* the size of the function's largest copy */
};

/* Adds the sizes of the frames of map. If sizes already has their outermost function, the frames that it
 * lacks get a size of 0, because they were optimized away. Returns false if out of memory. */
[[nodiscard]] bool bm_inline_sizes_add(struct bm_inline_sizes *sizes, const struct bm_llvm_code_map *map);
/* Frees sizes and leaves it empty. */
void bm_inline_sizes_free(struct bm_inline_sizes *sizes);

/* Returns the size of node, without its callees: that in the longest inline stack that ends its context. */
uint64_t bm_inline_sizes_get(const struct bm_inline_sizes *sizes, const struct bm_profile_tree *tree,
			     uint32_t node);
