/* bb_addr_map.h: the basic blocks of a binary, from the .llvm_bb_addr_map section of clang 14 to 22. */
#pragma once
#include "exporter/elf/elf_file.h"

#define BM_NO_BLOCK UINT32_MAX
#define BM_BLOCK_MAP_FLAG "-fbasic-block-address-map (before clang 18: -fbasic-block-sections=labels)"

constexpr int BM_BLOCK_RETURNS = 1;	  /* or ends in a tail call */
constexpr int BM_BLOCK_IS_EH_PAD = 4;	  /* an exception landing pad */
constexpr int BM_BLOCK_FALLS_THROUGH = 8; /* into the next block of its range; never set on the last */

struct bm_basic_block {
	uint64_t start;
	uint64_t hash; /* from clang's -emit-bb-hash, if its function has_hashes */
	uint32_t size;
	uint32_t id; /* identifies the block in a profile; a clone has the ID of its original */
	uint32_t range;
	uint32_t flags;
};

/* Blocks that are contiguous in memory. A function that was split has several ranges. */
struct bm_block_range {
	uint64_t start;
	uint32_t first, count; /* indices into blocks */
	uint32_t function;
};

/* The blocks of a function are consecutive, and the first is its entry. */
struct bm_mapped_function {
	uint32_t first, count; /* indices into blocks */
	bool has_hashes;
};

/* A zeroed map is empty. */
struct bm_block_map {
	BM_VEC(struct bm_basic_block) blocks;
	BM_VEC(struct bm_block_range) ranges;
	BM_VEC(struct bm_mapped_function) functions;
	BM_VEC(struct bm_block_range) by_address; /* the ranges that contain code, sorted */
	unsigned version;			  /* the highest of any function */
};

/* Reads the block map of file; it is empty if file has no such section. On failure map is empty. */
int bm_block_map_read(const struct bm_elf *file, struct bm_block_map *map, struct bm_error *err);
/* Appends the section contents data to map, without updating by_address. is_legacy selects the section type
 * of clang 14, and name prefixes messages. On failure map keeps the functions parsed so far. */
int bm_block_map_parse(struct bm_block_map *map, const void *data, size_t size, bool is_legacy,
		       size_t address_size, const char *name, struct bm_error *err);
/* Frees map and leaves it without blocks. */
void bm_block_map_free(struct bm_block_map *map);

/* Returns the index of the non-empty block that contains address, or BM_NO_BLOCK. */
uint32_t bm_block_map_find_source(const struct bm_block_map *map, uint64_t address);
/* Returns the index of the first block that starts at address, else of the block that contains it or ends at
 * it before padding, else BM_NO_BLOCK. */
uint32_t bm_block_map_find_target(const struct bm_block_map *map, uint64_t address);

/* Returns the index of the function that contains block. */
static inline uint32_t bm_block_map_get_function(const struct bm_block_map *map, uint32_t block)
{
	return map->ranges.items[map->blocks.items[block].range].function;
}

/* Returns the entry address of the function at index function. */
static inline uint64_t bm_block_map_get_entry(const struct bm_block_map *map, size_t function)
{
	return map->blocks.items[map->functions.items[function].first].start;
}
