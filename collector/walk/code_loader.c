#include "collector/walk/code_loader.h"

#include "collector/process/mapped_files.h"
#include "collector/process/procfs.h"
#include "collector/walk/moved_text.h"
#include "common/util.h"

#include <elf.h>
#include <sys/auxv.h>
#include <sys/uio.h>
#include <unistd.h>

constexpr uint64_t SEGMENT_SIZE = 256 << 10; /* translated as a unit, in about 1 ms */
constexpr size_t SEGMENTS_MAX = 1 << 16;
constexpr size_t READ_SIZE = 32 << 10;
/* The minimum interval between two reads of a process's mappings, as a multiple of the CPU time of a read. */
constexpr uint64_t BACKOFF_FACTOR = 50;
constexpr char VDSO_NAME[] = "[vdso]";

struct cached_process {
	struct bm_proc_maps maps;
	struct bm_proc_range program_text;
	uint64_t next_read_time;
	bool is_current, is_used, has_jit;
};

static struct cached_process *find_process(const struct bm_code_loader *loader, uint32_t pid)
{
	return (void *)bm_hash_map_get(&loader->processes, pid);
}

static void free_process(struct cached_process *process)
{
	if (process)
		bm_proc_free_maps(&process->maps);
	free(process);
}

void bm_loader_free(struct bm_code_loader *loader)
{
	for (size_t i = 0; i < loader->processes.capacity; i++)
		free_process((void *)loader->processes.slots[i].value);
	bm_hash_map_free(&loader->processes);
	bm_hash_map_free(&loader->segments);
}

void bm_loader_invalidate_maps(struct bm_code_loader *loader, uint32_t pid)
{
	struct cached_process *process = find_process(loader, pid);

	if (process)
		process->is_current = false;
}

void bm_loader_evict_process(struct bm_code_loader *loader, uint32_t pid)
{
	free_process(find_process(loader, pid));
	bm_hash_map_remove(&loader->processes, pid);
}

void bm_loader_evict_idle(struct bm_code_loader *loader)
{
	bm_pid_vec idle_pids = {};

	for (size_t i = 0; i < loader->processes.capacity; i++) {
		const struct bm_hash_map_slot *slot = &loader->processes.slots[i];
		struct cached_process *process = (void *)slot->value;

		if (process && !process->is_used && !bm_vec_push(&idle_pids, (uint32_t)slot->key))
			break;
		if (process)
			process->is_used = false;
	}
	bm_vec_each(pid, &idle_pids)
		bm_loader_evict_process(loader, *pid);
	bm_vec_free(&idle_pids);
}

static bool is_jit(const struct cached_process *process, const struct bm_proc_mapping *mapping)
{
	return bm_mapping_is_memory(mapping) &&
	       !bm_mapping_is_moved_text(&process->maps, mapping, process->program_text);
}

/* Sets *out to the cache entry of pid, rereading stale mappings if the rate limit allows. An exited process
 * keeps its last mappings. Returns 0 or -ENOMEM. */
static int load_process(struct bm_code_loader *loader, uint32_t pid, struct cached_process **out,
			struct bm_error *err)
{
	struct cached_process *process = find_process(loader, pid);

	if (!process) {
		process = calloc(1, sizeof(*process));
		if (!process || !bm_hash_map_put(&loader->processes, pid, (uintptr_t)process)) {
			free(process);
			return bm_fail_memory(err);
		}
	}
	*out = process;
	process->is_used = true;
	if (process->is_current)
		return 0;

	uint64_t now = bm_read_clock(CLOCK_MONOTONIC);
	uint64_t start_cpu_time = bm_read_clock(CLOCK_THREAD_CPUTIME_ID);
	struct bm_proc_maps maps = {};

	if (now < process->next_read_time)
		return 0;

	int rc = bm_proc_read_maps(pid, &maps, err);

	if (!rc && maps.mappings.count) {
		bm_proc_free_maps(&process->maps);
		process->maps = maps;
		process->program_text = bm_proc_get_program_text(maps.tid);
	}
	process->is_current = true;
	process->has_jit = false;
	bm_vec_each(mapping, &process->maps.mappings)
		process->has_jit |= is_jit(process, mapping);
	if (loader->set_paused)
		process->next_read_time =
			now + BACKOFF_FACTOR * (bm_read_clock(CLOCK_THREAD_CPUTIME_ID) - start_cpu_time);
	return rc == -ENOMEM ? rc : 0;
}

static int compare_with_mapping(const void *key, const void *item)
{
	const struct bm_mmap_record *map = &((const struct bm_proc_mapping *)item)->fixed.map;
	uint64_t address = *(const uint64_t *)key;

	return address < map->start ? -1 : address - map->start >= map->length;
}

static const struct bm_proc_mapping *find_mapping(const struct cached_process *process, uint64_t address)
{
	if (!process->maps.mappings.count)
		return nullptr;
	return bsearch(&address, process->maps.mappings.items, process->maps.mappings.count,
		       sizeof(struct bm_proc_mapping), compare_with_mapping);
}

int bm_loader_truncate_at_jit(struct bm_code_loader *loader, uint32_t pid, uint64_t ip,
			      struct bm_walk_path *path, struct bm_error *err)
{
	struct cached_process *process;
	int rc = load_process(loader, pid, &process, err);

	for (uint16_t i = 0; !rc && process->has_jit && i <= path->count; i++) {
		uint64_t address = i ? path->branches[i - 1].to : ip;
		const struct bm_proc_mapping *mapping = find_mapping(process, address);

		if (mapping && is_jit(process, mapping)) {
			path->count = i;
			path->last_ip = address;
			path->end = BM_END_JIT;
		}
	}
	return rc;
}

uint64_t bm_loader_find_vdso(struct bm_code_loader *loader, uint32_t pid)
{
	struct cached_process *process;
	struct bm_error ignored; /* If out of memory, the caller continues without the vDSO. */

	if (load_process(loader, pid, &process, &ignored))
		return 0;
	bm_vec_each(mapping, &process->maps.mappings)
		if (!strcmp(mapping->name, VDSO_NAME))
			return mapping->fixed.map.start;
	return 0;
}

static void clear_trie_if_full(struct bm_code_loader *loader)
{
	if (!bm_trie_is_full(&loader->builder) && loader->segments.count < SEGMENTS_MAX)
		return;
	if (loader->set_paused)
		loader->set_paused(loader->context, true);
	bm_trie_clear(&loader->builder);
	if (loader->set_paused)
		loader->set_paused(loader->context, false);
	bm_hash_map_free(&loader->segments);
}

/* A file or, if fd is -1, the memory of thread tid. */
struct code_source {
	int fd;
	uint32_t tid;
	uint64_t start, end; /* the mapped range, as file offsets or addresses */
	uint64_t identity;
};

static ssize_t read_code(const struct code_source *source, uint8_t *code, size_t size, uint64_t position)
{
	if (source->fd >= 0)
		return pread(source->fd, code, size, (off_t)position);

	/* Unlike /proc/PID/mem, this never reads device memory. */
	const struct iovec local = { code, size }, remote = { (void *)(uintptr_t)position, size };

	return process_vm_readv((pid_t)source->tid, &local, 1, &remote, 1, 0);
}

/* Translates the bytes of source in [start, end). is_requested means that a walk stopped at start. Returns
 * whether start was requested and the trie has its instruction. */
static bool translate_range(struct bm_code_loader *loader, const struct code_source *source, uint64_t start,
			    uint64_t end, bool is_requested)
{
	uint8_t code[READ_SIZE + BM_CODE_PADDING];
	bool has_first = false;

	for (uint64_t position = start; position < end; position += READ_SIZE) {
		size_t size = MIN(end - position, READ_SIZE);
		ssize_t read_size = read_code(source, code, size + BM_CODE_PADDING, position);

		if (read_size <= 0)
			break;
		memset(code + read_size, 0, MIN(BM_CODE_PADDING, sizeof(code) - (size_t)read_size));
		if (is_requested && position == start)
			has_first = bm_trie_insert_executed(&loader->builder, code);
		bm_trie_insert_range(&loader->builder, code, MIN(size, (size_t)read_size));
		if (loader->on_progress)
			loader->on_progress(loader->context);
	}
	return has_first;
}

/* Translates the instruction at position and, the first time, its whole segment. Returns whether the trie has
 * that instruction. */
static bool translate_position(struct bm_code_loader *loader, const struct code_source *source,
			       uint64_t position)
{
	uint64_t segment = position / SEGMENT_SIZE * SEGMENT_SIZE;
	bool is_translated = translate_range(loader, source, position, position + 64, true);

	if (!bm_hash_map_get(&loader->segments, source->identity + segment) &&
	    bm_hash_map_put(&loader->segments, source->identity + segment, 1))
		translate_range(loader, source, MAX(segment, source->start),
				MIN(segment + SEGMENT_SIZE, source->end), false);
	return is_translated;
}

/* Every 64-bit process has the same vDSO as this one. Its section headers follow its code. */
static bool translate_vdso(struct bm_code_loader *loader, uint64_t offset)
{
	const uint8_t *vdso = (const uint8_t *)getauxval(AT_SYSINFO_EHDR);

	if (!vdso || offset >= ((const Elf64_Ehdr *)vdso)->e_shoff)
		return false;
	bm_trie_insert_range(&loader->builder, vdso + offset,
			     MIN(((const Elf64_Ehdr *)vdso)->e_shoff - offset, 1024));
	return bm_trie_insert_executed(&loader->builder, vdso + offset);
}

static bool translate_address(struct bm_code_loader *loader, const struct cached_process *process,
			      uint64_t address)
{
	const struct bm_proc_mapping *mapping = find_mapping(process, address);

	if (!mapping || is_jit(process, mapping))
		return false;

	const struct bm_mmap_record *map = &mapping->fixed.map;
	uint64_t offset = address - map->start + map->offset;

	if (!strcmp(mapping->name, VDSO_NAME))
		return translate_vdso(loader, offset);
	if (bm_mapping_is_moved_text(&process->maps, mapping, process->program_text)) {
		const struct code_source memory = { .fd = -1,
						    .tid = process->maps.tid,
						    .start = map->start,
						    .end = map->start + map->length,
						    .identity = bm_hash_u64(process->maps.tid) };

		return translate_position(loader, &memory, address);
	}

	struct code_source file = { .start = map->offset, .end = map->offset + map->length };

	file.fd = bm_mapped_file_open(process->maps.tid, &mapping->fixed, mapping->name, &file.identity);
	if (file.fd < 0)
		return false;

	bool is_translated = translate_position(loader, &file, offset);

	close(file.fd);
	return is_translated;
}

int bm_loader_load_code(struct bm_code_loader *loader, uint32_t pid, uint64_t address, struct bm_error *err)
{
	struct cached_process *process;
	int rc = load_process(loader, pid, &process, err);

	clear_trie_if_full(loader);
	if (rc || translate_address(loader, process, address))
		return rc ?: 1;
	/* A request can arrive before the MMAP2 record of the mapping that contains address. */
	process->is_current = false;
	rc = load_process(loader, pid, &process, err);
	return rc ?: translate_address(loader, process, address);
}
