#include "collector/ptrace/record_emitter.h"

#ifdef __x86_64__
#include "collector/process/capabilities.h"
#include "collector/process/process_tracker.h"
#include "collector/process/procfs.h"
#include "collector/process/pseudo_file.h"
#include "collector/rate/rate_controller.h"
#include "collector/stack/code_maps.h"
#include "collector/walk/user_walker.h"
#include "common/util.h"

#include <sys/user.h>
#include <unistd.h>

struct bm_record_emitter {
	struct bm_rate_controller *controller;
	struct bm_walker *walker;
	struct bm_tracker tracker;
	struct bm_code_maps code_maps;	 /* empty without call stacks */
	struct bm_hash_map maps;	 /* PID to the struct bm_proc_maps at its last sample */
	struct bm_hash_map current_maps; /* the PIDs whose entry in maps is up to date */
	uint64_t last_sweep_time;
	bool has_call_stacks, has_logged_permission_error;
};

int bm_emitter_new(uint32_t pid, struct bm_rate_controller *controller,
		   const struct bm_collector_options *options, bm_record_fn *sink, void *context,
		   struct bm_record_emitter **out, struct bm_error *err)
{
	struct bm_record_emitter *emitter = calloc(1, sizeof(*emitter));
	struct perf_event_attr attr;
	union bm_record_buffer buffer;

	if (!emitter)
		return bm_fail_memory(err);
	emitter->controller = controller;
	emitter->has_call_stacks = options->has_call_stacks;
	emitter->tracker = (struct bm_tracker){
		.sink = sink,
		.context = context,
		.observer = options->has_call_stacks ? bm_code_maps_handle_record : nullptr,
		.observer_context = &emitter->code_maps,
		.logger = options->logger,
		.own_pid = (uint32_t)getpid(),
	};
	bm_rate_describe_event(controller, &attr);

	int rc = bm_walker_new(&emitter->walker, err);

	rc = rc ?: bm_tracker_add_suspended(&emitter->tracker, pid, err);
	rc = rc ?: sink(context, bm_record_make_attr(&buffer, &attr), err);
	if (rc)
		bm_emitter_free(emitter);
	else
		*out = emitter;
	return rc;
}

static void free_maps(struct bm_proc_maps *maps)
{
	if (maps)
		bm_proc_free_maps(maps);
	free(maps);
}

void bm_emitter_free(struct bm_record_emitter *emitter)
{
	if (!emitter)
		return;
	for (size_t i = 0; i < emitter->maps.capacity; i++)
		free_maps((void *)emitter->maps.slots[i].value);
	bm_hash_map_free(&emitter->maps);
	bm_hash_map_free(&emitter->current_maps);
	bm_tracker_free(&emitter->tracker);
	bm_code_maps_free(&emitter->code_maps);
	bm_walker_free(emitter->walker);
	free(emitter);
}

void bm_emitter_invalidate_maps(struct bm_record_emitter *emitter, uint32_t pid)
{
	bm_hash_map_remove(&emitter->current_maps, pid);
}

static void evict_process(struct bm_record_emitter *emitter, uint32_t pid)
{
	bm_emitter_invalidate_maps(emitter, pid);
	free_maps((void *)bm_hash_map_get(&emitter->maps, pid));
	bm_hash_map_remove(&emitter->maps, pid);
	bm_walker_evict_process(emitter->walker, pid);
}

static struct bm_sample_id make_sample_id(uint32_t pid, uint32_t tid)
{
	return (struct bm_sample_id){ pid, tid, bm_read_clock(CLOCK_MONOTONIC) };
}

int bm_emitter_handle_fork(struct bm_record_emitter *emitter, uint32_t pid, uint32_t tid, uint32_t parent,
			   struct bm_error *err)
{
	union bm_record_buffer buffer;

	bm_record_make_task(&buffer, PERF_RECORD_FORK, 0, parent, make_sample_id(pid, tid));
	return bm_tracker_process_record(&emitter->tracker, &buffer.header, err);
}

int bm_emitter_handle_exec(struct bm_record_emitter *emitter, uint32_t pid, struct bm_error *err)
{
	union bm_record_buffer buffer;
	char name[16];

	evict_process(emitter, pid);
	bm_pseudo_file_read(name, sizeof(name), "/proc/%u/comm", pid);
	return bm_tracker_process_record(&emitter->tracker,
					 bm_record_make_exec(&buffer, name, make_sample_id(pid, pid)), err);
}

int bm_emitter_handle_exit(struct bm_record_emitter *emitter, uint32_t pid, struct bm_error *err)
{
	uint64_t now = bm_read_clock(CLOCK_MONOTONIC);

	evict_process(emitter, pid);
	if (now <= emitter->last_sweep_time + BM_SECOND)
		return 0;
	emitter->last_sweep_time = now;
	return bm_tracker_sweep(&emitter->tracker, now, err);
}

/* Returns whether maps contains mapping. Calls are in address order, so the search resumes at *next. */
static bool contains_mapping(const struct bm_proc_maps *maps, size_t *next,
			     const struct bm_proc_mapping *mapping)
{
	for (; maps && *next < maps->mappings.count; ++*next) {
		const struct bm_proc_mapping *cached = &maps->mappings.items[*next];

		if (cached->fixed.map.start >= mapping->fixed.map.start)
			return !memcmp(&cached->fixed.map, &mapping->fixed.map, sizeof(cached->fixed.map)) &&
			       cached->fixed.inode == mapping->fixed.inode &&
			       cached->fixed.prot == mapping->fixed.prot &&
			       !strcmp(cached->name, mapping->name);
	}
	return false;
}

/* Emits the mappings that are new since the last sample of process id.pid. Takes ownership of maps. */
static int update_maps(struct bm_record_emitter *emitter, struct bm_sample_id id, struct bm_proc_maps *maps,
		       struct bm_error *err)
{
	const struct bm_proc_maps *cached = (void *)bm_hash_map_get(&emitter->maps, id.pid);
	bool has_changed = !cached || cached->mappings.count != maps->mappings.count;
	union bm_record_buffer buffer;
	size_t next = 0;
	int rc = 0;

	bm_vec_each(mapping, &maps->mappings) {
		if (rc || contains_mapping(cached, &next, mapping))
			continue;
		has_changed = true;
		bm_record_make_mmap2(&buffer, &mapping->fixed, mapping->name, id);
		rc = bm_tracker_process_record(&emitter->tracker, &buffer.header, err);
	}
	if (!rc && has_changed) {
		evict_process(emitter, id.pid);
		if (bm_hash_map_put(&emitter->maps, id.pid, (uintptr_t)maps))
			return 0;
		rc = bm_fail_memory(err);
	}
	free_maps(maps);
	return rc;
}

/* Returns 0 if rc means that process pid has exited or is unreadable, so that only its samples are lost. */
static int ignore_unreadable_process(struct bm_record_emitter *emitter, uint32_t pid, int rc)
{
	if (bm_is_permission_error(rc) && !emitter->has_logged_permission_error) {
		emitter->has_logged_permission_error = true;
		bm_warn(emitter->tracker.logger,
			"process %u is not dumpable; sampling it requires CAP_SYS_PTRACE", pid);
	}
	return bm_is_permission_error(rc) || rc == -ENOENT || rc == -ESRCH ? 0 : rc;
}

int bm_emitter_sample_thread(struct bm_record_emitter *emitter, uint32_t pid, uint32_t tid,
			     const struct user_regs_struct *regs, uint64_t cpu_time, struct bm_error *err)
{
	struct bm_sample_id id = make_sample_id(pid, tid);
	const struct perf_event_header header = { PERF_RECORD_SAMPLE, PERF_RECORD_MISC_USER,
						  sizeof(struct bm_sample_record) };
	const struct bm_sample_record sample = { header, regs->rip, pid, tid, id.time, cpu_time };
	struct bm_walk_path path;
	int rc = 0;

	/* Reading the mappings takes time in proportion to their number, and each thread adds two. */
	if (!bm_hash_map_get(&emitter->current_maps, pid)) {
		struct bm_proc_maps *maps = calloc(1, sizeof(*maps));

		rc = maps ? bm_proc_read_thread_maps(tid, maps, err) : bm_fail_memory(err);
		if (rc || !maps->mappings.count) {
			free_maps(maps);
			return ignore_unreadable_process(emitter, pid, rc);
		}
		rc = update_maps(emitter, id, maps, err);
		if (!rc && !bm_hash_map_put(&emitter->current_maps, pid, 1))
			rc = bm_fail_memory(err);
	}
	rc = rc ?: bm_walker_walk_thread(emitter->walker, pid, tid, regs, &path, err);
	if (rc)
		return rc;

	struct bm_sample_chain chain_buffer, *chain = emitter->has_call_stacks ? &chain_buffer : nullptr;

	if (chain)
		bm_call_chain_compute_for_walk(&emitter->code_maps, &sample, &path,
					       bm_walker_copy_stack(emitter->walker), chain);
	return bm_rate_emit_sample(emitter->controller, &sample, &path, chain, bm_tracker_process_record,
				   &emitter->tracker, err);
}
#endif
