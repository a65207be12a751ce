#include "common/hash_map.h"

#include "common/util.h"

#include <stdlib.h>

static struct bm_hash_map_slot *find_slot(const struct bm_hash_map *map, uint64_t key)
{
	size_t mask = map->capacity - 1, index = bm_hash_u64(key) & mask;

	while (map->slots[index].value && map->slots[index].key != key)
		index = (index + 1) & mask;
	return &map->slots[index];
}

uint64_t bm_hash_map_get(const struct bm_hash_map *map, uint64_t key)
{
	return map->count ? find_slot(map, key)->value : 0;
}

static bool grow_map(struct bm_hash_map *map)
{
	struct bm_hash_map larger = { .count = map->count, .capacity = MAX(map->capacity * 2, 16) };

	larger.slots = calloc(larger.capacity, sizeof(*larger.slots));
	if (!larger.slots)
		return false;
	for (size_t i = 0; i < map->capacity; i++)
		if (map->slots[i].value)
			*find_slot(&larger, map->slots[i].key) = map->slots[i];
	free(map->slots);
	*map = larger;
	return true;
}

bool bm_hash_map_put(struct bm_hash_map *map, uint64_t key, uint64_t value)
{
	if (map->count * 2 >= map->capacity && !bm_hash_map_get(map, key) && !grow_map(map))
		return false;

	struct bm_hash_map_slot *slot = find_slot(map, key);

	map->count += !slot->value;
	*slot = (struct bm_hash_map_slot){ key, value };
	return true;
}

void bm_hash_map_remove(struct bm_hash_map *map, uint64_t key)
{
	if (!bm_hash_map_get(map, key))
		return;

	size_t mask = map->capacity - 1, hole = (size_t)(find_slot(map, key) - map->slots);

	/* Backward-shift deletion: move each later entry whose probe sequence crosses the hole into it. */
	for (size_t index = (hole + 1) & mask; map->slots[index].value; index = (index + 1) & mask) {
		if (((index - bm_hash_u64(map->slots[index].key)) & mask) >= ((index - hole) & mask)) {
			map->slots[hole] = map->slots[index];
			hole = index;
		}
	}
	map->slots[hole].value = 0;
	map->count--;
}

void bm_hash_map_free(struct bm_hash_map *map)
{
	free(map->slots);
	*map = (struct bm_hash_map){};
}
