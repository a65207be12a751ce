#include "collector/stack/code_maps.h"

#include "collector/process/mapped_files.h"
#include "common/error.h"
#include "common/util.h"

#include <unistd.h>

constexpr uint64_t EVICTION_INTERVAL = 60 * BM_SECOND;
constexpr uint64_t VDSO_IDENTITY = 1;

struct code_file {
	struct bm_unwind_table *table;
	uint64_t identity;
	size_t reference_count;
};

struct code_mapping {
	uint64_t start, end, offset;
	struct code_file *file;
};

struct bm_process_code {
	BM_VEC(struct code_mapping) mappings; /* sorted and disjoint */
};

static void release_file(struct bm_code_maps *maps, struct code_file *file)
{
	if (--file->reference_count)
		return;
	bm_hash_map_remove(&maps->files, file->identity);
	bm_unwind_table_free(file->table);
	free(file);
}

static void free_map(struct bm_code_maps *maps, struct bm_process_code *map)
{
	if (!map)
		return;
	bm_vec_each(mapping, &map->mappings)
		release_file(maps, mapping->file);
	bm_vec_free(&map->mappings);
	free(map);
}

void bm_code_maps_free(struct bm_code_maps *maps)
{
	for (size_t i = 0; i < maps->processes.capacity; i++)
		free_map(maps, (void *)maps->processes.slots[i].value);
	bm_hash_map_free(&maps->processes);
	bm_hash_map_free(&maps->files);
}

const struct bm_process_code *bm_code_maps_get_process(const struct bm_code_maps *maps, uint32_t pid)
{
	return (const void *)bm_hash_map_get(&maps->processes, pid);
}

static void remove_process(struct bm_code_maps *maps, uint32_t pid)
{
	free_map(maps, (void *)bm_hash_map_get(&maps->processes, pid));
	bm_hash_map_remove(&maps->processes, pid);
}

/* Returns the mappings of process pid, or NULL if allocation fails. */
static struct bm_process_code *get_or_add_process(struct bm_code_maps *maps, uint32_t pid)
{
	struct bm_process_code *map = (void *)bm_hash_map_get(&maps->processes, pid);

	if (map)
		return map;
	map = calloc(1, sizeof(*map));
	if (map && bm_hash_map_put(&maps->processes, pid, (uintptr_t)map))
		return map;
	free(map);
	return nullptr;
}

/* Returns false if allocation fails. */
static bool copy_process(struct bm_code_maps *maps, uint32_t parent_pid, uint32_t pid)
{
	const struct bm_process_code *parent = bm_code_maps_get_process(maps, parent_pid);

	remove_process(maps, pid);
	if (!parent)
		return true;

	struct bm_process_code *map = get_or_add_process(maps, pid);

	if (!map || !bm_vec_append(&map->mappings, parent->mappings.items, parent->mappings.count))
		return false;
	bm_vec_each(mapping, &map->mappings)
		mapping->file->reference_count++;
	return true;
}

/* Returns a new reference to the file of record. Returns NULL, so that call stacks end at the mapping, if it
 * has no accessible file or if memory or descriptors are short. */
static struct code_file *acquire_file(struct bm_code_maps *maps, const struct bm_mmap2_record *record)
{
	const char *name = bm_record_get_mmap2_name(record);
	uint64_t identity = VDSO_IDENTITY;
	/* The vDSO of a 32-bit process is another file. */
	bool is_vdso = !strcmp(name, "[vdso]") && record->map.start > UINT32_MAX;
	int fd = record->inode ? bm_mapped_file_open(record->map.tid, record, name, &identity) : -1;

	if (fd < 0 && (record->inode || !is_vdso))
		return nullptr;

	struct code_file *file = (void *)bm_hash_map_get(&maps->files, identity);

	if (file || maps->files.count >= (size_t)sysconf(_SC_OPEN_MAX) / 2) {
		if (fd >= 0)
			close(fd);
		if (file)
			file->reference_count++;
		return file;
	}

	struct bm_unwind_table *table = bm_unwind_table_new(fd);

	file = malloc(sizeof(*file));
	if (table && file && bm_hash_map_put(&maps->files, identity, (uintptr_t)file)) {
		*file = (struct code_file){ table, identity, 1 };
		return file;
	}
	bm_unwind_table_free(table);
	free(file);
	return nullptr;
}

/* map must have the capacity for another mapping. */
static void insert_mapping(struct bm_process_code *map, size_t index, struct code_mapping mapping)
{
	struct code_mapping *slot = map->mappings.items + index;

	memmove(slot + 1, slot, (map->mappings.count++ - index) * sizeof(*slot));
	*slot = mapping;
}

/* Splits the mapping that extends across address, if any; map must have the capacity for another mapping.
 * Returns the number of mappings below address. */
static size_t split_mapping(struct bm_process_code *map, uint64_t address)
{
	size_t index = bm_vec_rank(&map->mappings, start, address);
	struct code_mapping *lower = index ? &map->mappings.items[index - 1] : nullptr;

	if (lower && lower->end > address) {
		insert_mapping(map, index,
			       (struct code_mapping){ address, lower->end,
						      lower->offset + address - lower->start, lower->file });
		lower->end = address;
		lower->file->reference_count++;
	}
	return index;
}

/* Returns false if allocation fails. */
static bool add_mapping(struct bm_code_maps *maps, const struct bm_mmap2_record *record)
{
	struct bm_process_code *map = get_or_add_process(maps, record->map.pid);

	if (!map || !bm_vec_reserve(&map->mappings, 3))
		return false;

	const struct code_mapping mapping = { record->map.start,
					      bm_add_sat(record->map.start, record->map.length),
					      record->map.offset, acquire_file(maps, record) };
	size_t first = split_mapping(map, mapping.start), end = split_mapping(map, mapping.end);

	for (size_t i = first; i < end; i++)
		release_file(maps, map->mappings.items[i].file);
	memmove(map->mappings.items + first, map->mappings.items + end,
		(map->mappings.count - end) * sizeof(mapping));
	map->mappings.count -= end - first;
	if (mapping.file)
		insert_mapping(map, first, mapping);
	return true;
}

static void evict_idle_tables(struct bm_code_maps *maps, uint64_t time)
{
	if (time < maps->last_eviction_time + EVICTION_INTERVAL)
		return;
	maps->last_eviction_time = time;
	for (size_t i = 0; i < maps->files.capacity; i++) {
		const struct code_file *file = (const void *)maps->files.slots[i].value;

		if (file)
			bm_unwind_table_evict_if_idle(file->table);
	}
}

int bm_code_maps_handle_record(void *context, const struct perf_event_header *record, struct bm_error *err)
{
	struct bm_code_maps *maps = context;
	const struct bm_task_record *task = (const void *)record;
	bool is_stored = true;

	if (record->type == PERF_RECORD_MMAP2)
		is_stored = add_mapping(maps, (const void *)record);
	else if (record->type == PERF_RECORD_FORK && task->pid != task->parent_pid)
		is_stored = copy_process(maps, task->parent_pid, task->pid);
	else if (record->type == PERF_RECORD_COMM && record->misc & PERF_RECORD_MISC_COMM_EXEC)
		remove_process(maps, ((const struct bm_comm_record *)record)->pid);
	else if (record->type == PERF_RECORD_EXIT && record->misc & BM_MISC_PROCESS_ENDED)
		remove_process(maps, task->pid);
	evict_idle_tables(maps, bm_record_get_sample_id(record).time);
	return is_stored ? 0 : bm_fail_memory(err);
}

static const struct code_mapping *find_mapping(const struct bm_process_code *map, uint64_t address)
{
	size_t count = map ? bm_vec_rank(&map->mappings, start, address + 1) : 0;

	return count && address < map->mappings.items[count - 1].end ? &map->mappings.items[count - 1]
								     : nullptr;
}

struct bm_unwind_rule bm_process_code_get_leaf_rule(const struct bm_process_code *map, uint64_t address)
{
	const struct code_mapping *mapping = find_mapping(map, address);

	if (!mapping)
		return (struct bm_unwind_rule){};
	return bm_unwind_table_get_leaf_rule(mapping->file->table,
					     address - mapping->start + mapping->offset);
}

struct bm_unwind_rule bm_process_code_get_caller_rule(const struct bm_process_code *map, uint64_t address)
{
	const struct code_mapping *mapping = find_mapping(map, address - 1);

	if (!mapping)
		return (struct bm_unwind_rule){};
	return bm_unwind_table_get_caller_rule(mapping->file->table,
					       address - mapping->start + mapping->offset);
}
