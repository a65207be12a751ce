/* hash_map.h: a hash map from 64-bit keys to non-zero 64-bit values, such as an array index plus one. A
 * zeroed map is empty. Not thread-safe. */
#pragma once
#include <stddef.h>
#include <stdint.h>

struct bm_hash_map {
	struct bm_hash_map_slot {
		uint64_t key, value; /* value 0: the slot is free */
	} *slots;
	size_t count, capacity;
};

/* Returns the value for key, or 0 if key is absent. */
uint64_t bm_hash_map_get(const struct bm_hash_map *map, uint64_t key);
/* Sets the value for key; value must not be 0. Returns false, with map unchanged, if allocation fails,
 * which only a new key needs. */
bool bm_hash_map_put(struct bm_hash_map *map, uint64_t key, uint64_t value);
/* Removes key, if present. Other entries may move to different slots. */
void bm_hash_map_remove(struct bm_hash_map *map, uint64_t key);
/* Frees the slots and leaves map empty. */
void bm_hash_map_free(struct bm_hash_map *map);
