#include "collector/process/process_tracker.h"

#include "bpf/sampler.h"
#include "collector/process/capabilities.h"
#include "collector/process/procfs.h"
#include "collector/process/pseudo_file.h"
#include "common/util.h"

#include <signal.h>

enum process_state {
	UNTRACKED,
	SUSPENDED,   /* forked from the collector, before its exec */
	UNDESCRIBED, /* Any mappings that readers have for this PID belong to an earlier process. */
	UNRELIABLE,  /* described, but the kernel has lost records since */
	STALE,	     /* described, but the reader may have missed records */
	DESCRIBED,
};

/* A flag in addition to the state. EXIT records are per thread and can be lost, so they cannot signal process
 * exit. */
constexpr uint64_t FLAG_EXITED = 0x100;

/* The most EXIT records that one sweep emits: far below the backlog limit for a full ring. */
constexpr size_t SWEEP_MAX = 65536;

static_assert(BM_RECORD_MEMBER >= BM_RECORD_INTERNAL_MIN && BM_RECORD_WALK >= BM_RECORD_INTERNAL_MIN);

static enum process_state get_state(const struct bm_tracker *tracker, uint32_t pid)
{
	/* Tasks outside the PID namespace have the ID 0, and those already reaped -1. */
	if ((int32_t)pid <= 0 || pid == tracker->own_pid)
		return UNTRACKED;

	enum process_state state = bm_hash_map_get(&tracker->processes, pid) & ~FLAG_EXITED;

	return state == UNTRACKED && tracker->tracks_all ? UNDESCRIBED : state;
}

static int set_state(struct bm_tracker *tracker, uint32_t pid, enum process_state state, struct bm_error *err)
{
	return bm_hash_map_put(&tracker->processes, pid, state) ? 0 : bm_fail_memory(err);
}

static int notify_observer(struct bm_tracker *tracker, const struct perf_event_header *record,
			   struct bm_error *err)
{
	return tracker->observer ? tracker->observer(tracker->observer_context, record, err) : 0;
}

static int emit_record(struct bm_tracker *tracker, const struct perf_event_header *record,
		       struct bm_error *err)
{
	return notify_observer(tracker, record, err) ?: tracker->sink(tracker->context, record, err);
}

static uint64_t get_current_time(const struct bm_tracker *tracker)
{
	return bm_read_clock(CLOCK_MONOTONIC) + tracker->clock_offset;
}

static bool has_valid_mappings(const struct bm_tracker *tracker, uint32_t pid, uint64_t time)
{
	return !tracker->loss_end && time >= bm_hash_map_get(&tracker->valid_from, pid);
}

static int emit_mapping(struct bm_tracker *tracker, struct bm_mapping_origin origin,
			union bm_record_buffer *buffer, struct bm_error *err)
{
	const struct bm_mmap2_record *record = &buffer->mmap2;
	int rc = notify_observer(tracker, &buffer->header, err);

	if (bm_is_permission_error(bm_mapped_files_identify(&tracker->files, origin, buffer)) &&
	    !tracker->has_warned_files) {
		tracker->has_warned_files = true;
		bm_warn(tracker->logger,
			"%s: cannot read the build ID; deleted files require CAP_CHECKPOINT_RESTORE, and those of "
			"other users CAP_DAC_READ_SEARCH",
			bm_record_get_mmap2_name(record));
	}
	return rc ?: tracker->sink(tracker->context, &buffer->header, err);
}

static int emit_description(struct bm_tracker *tracker, struct bm_sample_id id,
			    const struct bm_proc_maps *maps, struct bm_error *err)
{
	union bm_record_buffer buffer;
	char name[16];

	bm_pseudo_file_read(name, sizeof(name), "/proc/%u/comm", id.pid);

	int rc = emit_record(tracker, bm_record_make_exec(&buffer, name, id), err);

	for (size_t i = 0; !rc && i < maps->mappings.count; i++) {
		bm_record_make_mmap2(&buffer, &maps->mappings.items[i].fixed, maps->mappings.items[i].name,
				     id);
		rc = emit_mapping(tracker, (struct bm_mapping_origin){ .tid = maps->tid }, &buffer, err);
	}
	return rc;
}

static int describe_process(struct bm_tracker *tracker, uint32_t pid, uint64_t time, struct bm_error *err)
{
	enum process_state state = get_state(tracker, pid);
	struct bm_proc_maps maps = {};

	if (state == DESCRIBED)
		return 0;

	int rc = bm_proc_read_maps(pid, &maps, err);

	if (bm_is_permission_error(rc)) {
		if (!tracker->has_warned_maps)
			bm_warn(tracker->logger, "%s", err->message);
		tracker->has_warned_maps = true;
		rc = 0;
	}
	if (!rc && state == UNRELIABLE &&
	    !bm_hash_map_put(&tracker->valid_from, pid,
			     maps.mappings.count ? get_current_time(tracker) : UINT64_MAX))
		rc = bm_fail_memory(err);
	/* For an exited process, keep a stale description, but clear one that may belong to another
	 * process. */
	if (!rc && (maps.mappings.count || state != STALE))
		rc = emit_description(tracker, (struct bm_sample_id){ pid, pid, time }, &maps, err);
	bm_proc_free_maps(&maps);
	return rc ?: set_state(tracker, pid, DESCRIBED, err);
}

int bm_tracker_add_running(struct bm_tracker *tracker, uint32_t pid, struct bm_error *err)
{
	return pid && pid != tracker->own_pid ? describe_process(tracker, pid, 0, err) : 0;
}

int bm_tracker_add_suspended(struct bm_tracker *tracker, uint32_t pid, struct bm_error *err)
{
	return set_state(tracker, pid, SUSPENDED, err);
}

static bool is_tracked(const struct bm_tracker *tracker, uint32_t pid)
{
	return get_state(tracker, pid) > SUSPENDED;
}

/* The BPF program has already filtered the samples, so every sampled process is a target. */
static int process_sample(struct bm_tracker *tracker, const struct bm_sample_record *sample,
			  struct bm_error *err)
{
	if (get_state(tracker, sample->pid) == SUSPENDED)
		return 0;

	int rc = tracker->loss_end ? 0 : describe_process(tracker, sample->pid, sample->time, err);

	if (rc || has_valid_mappings(tracker, sample->pid, sample->time))
		return rc ?: emit_record(tracker, &sample->header, err);

	union {
		struct bm_sample_record sample;
		uint8_t bytes[BM_RECORD_SIZE_MAX];
	} flagged;

	memcpy(&flagged, sample, sample->header.size);
	flagged.sample.header.misc |= BM_MISC_MAPPINGS_LOST;
	return emit_record(tracker, &flagged.sample.header, err);
}

static int remove_process(struct bm_tracker *tracker, uint32_t pid, uint64_t time, struct bm_error *err)
{
	union bm_record_buffer buffer;

	if (!bm_hash_map_get(&tracker->processes, pid))
		return 0;
	bm_hash_map_remove(&tracker->processes, pid);
	bm_hash_map_remove(&tracker->parents, pid);
	bm_hash_map_remove(&tracker->valid_from, pid);
	bm_record_make_task(&buffer, PERF_RECORD_EXIT, BM_MISC_PROCESS_ENDED, pid,
			    (struct bm_sample_id){ pid, pid, time });
	return emit_record(tracker, &buffer.header, err);
}

static int process_fork(struct bm_tracker *tracker, const struct bm_task_record *task, struct bm_error *err)
{
	bool is_thread = task->pid == task->parent_pid;

	/* If an untracked parent reuses a PID, the earlier process with that PID has exited. */
	if (!is_tracked(tracker, task->parent_pid) || !task->pid)
		return is_thread ? 0 : remove_process(tracker, task->pid, task->time, err);
	if (is_thread)
		return emit_record(tracker, &task->header, err);
	bm_hash_map_remove(&tracker->valid_from, task->pid);
	if (!bm_hash_map_put(&tracker->parents, task->pid, task->parent_pid))
		return bm_fail_memory(err);

	int rc = describe_process(tracker, task->parent_pid, task->time, err);
	bool is_valid = has_valid_mappings(tracker, task->parent_pid, task->time);

	rc = rc ?: set_state(tracker, task->pid, is_valid ? DESCRIBED : UNRELIABLE, err);
	return rc ?: emit_record(tracker, &task->header, err);
}

static int process_comm(struct bm_tracker *tracker, const struct bm_comm_record *comm, struct bm_error *err)
{
	int rc = 0;

	if (comm->header.misc & PERF_RECORD_MISC_COMM_EXEC && get_state(tracker, comm->pid) != UNTRACKED) {
		bm_hash_map_remove(&tracker->valid_from, comm->pid);
		rc = set_state(tracker, comm->pid, DESCRIBED, err);
	}
	return rc || !is_tracked(tracker, comm->pid) ? rc : emit_record(tracker, &comm->header, err);
}

static int process_mapping(struct bm_tracker *tracker, const struct bm_mmap2_record *record,
			   struct bm_error *err)
{
	union bm_record_buffer copy;

	if (!is_tracked(tracker, record->map.pid))
		return 0;

	uint64_t age = get_current_time(tracker) - bm_record_get_sample_id(&record->map.header).time;
	const struct bm_mapping_origin origin = {
		record->map.tid, (uint32_t)bm_hash_map_get(&tracker->parents, record->map.pid),
		bm_read_clock(CLOCK_REALTIME) - age
	};

	memcpy(&copy, record, record->map.header.size);
	/* No event of this collector requests build IDs, so the kernel set this flag for another event. */
	copy.header.misc &= ~PERF_RECORD_MISC_MMAP_BUILD_ID;
	return emit_mapping(tracker, origin, &copy, err);
}

/* Sets every process that is SUSPENDED, STALE or DESCRIBED to state. */
static void invalidate_processes(struct bm_tracker *tracker, enum process_state state)
{
	for (size_t i = 0; i < tracker->processes.capacity; i++) {
		struct bm_hash_map_slot *slot = &tracker->processes.slots[i];
		uint64_t old_state = slot->value & ~FLAG_EXITED;

		if (old_state == DESCRIBED || old_state == STALE || old_state == SUSPENDED)
			slot->value = state | (slot->value & FLAG_EXITED);
	}
}

int bm_tracker_process_record(void *context, const struct perf_event_header *record, struct bm_error *err)
{
	struct bm_tracker *tracker = context;
	uint32_t pid = bm_record_get_sample_id(record).pid;

	/* A process that was described during the loss may have missed records too. */
	if (tracker->loss_end && bm_record_get_sample_id(record).time > tracker->loss_end) {
		tracker->loss_end = 0;
		invalidate_processes(tracker, UNRELIABLE);
	}
	switch (record->type) {
	case PERF_RECORD_SAMPLE:
	case BM_RECORD_WALK:
		return process_sample(tracker, (const void *)record, err);
	case PERF_RECORD_MMAP2:
		return process_mapping(tracker, (const void *)record, err);
	case PERF_RECORD_COMM:
		return process_comm(tracker, (const void *)record, err);
	case PERF_RECORD_FORK:
		return process_fork(tracker, (const void *)record, err);
	case PERF_RECORD_EXIT:
		return is_tracked(tracker, pid) ? emit_record(tracker, record, err) : 0;
	case BM_RECORD_MEMBER:
		return is_tracked(tracker, pid) ? 0 : set_state(tracker, pid, UNDESCRIBED, err);
	case PERF_RECORD_LOST: {
		/* A count of 0 marks the time from which a buffer may have been full. All buffers have been
		 * drained since. */
		tracker->loss_end = get_current_time(tracker);
		invalidate_processes(tracker, UNRELIABLE);

		uint64_t lost_count = bm_load64((const uint8_t *)(record + 1) + sizeof(uint64_t));

		return lost_count ? emit_record(tracker, record, err) : 0;
	}
	case PERF_RECORD_LOST_SAMPLES:
		return emit_record(tracker, record, err);
	default:
		return 0;
	}
}

void bm_tracker_invalidate(struct bm_tracker *tracker)
{
	invalidate_processes(tracker, STALE);
}

int bm_tracker_sweep(struct bm_tracker *tracker, uint64_t time, struct bm_error *err)
{
	bm_pid_vec exited = {};
	int rc = 0;

	/* Removal moves slots, so it is deferred until after the scan; if allocation fails, until the next
	 * sweep. */
	for (size_t i = 0; i < tracker->processes.capacity && exited.count < SWEEP_MAX; i++) {
		struct bm_hash_map_slot *slot = &tracker->processes.slots[i];

		if (slot->value & FLAG_EXITED && !bm_vec_push(&exited, (uint32_t)slot->key))
			break;
		if (slot->value && kill((pid_t)slot->key, 0) && errno == ESRCH)
			slot->value |= FLAG_EXITED;
	}
	bm_vec_each(pid, &exited)
		rc = rc ?: remove_process(tracker, *pid, time, err);
	bm_vec_free(&exited);
	return rc;
}

void bm_tracker_free(struct bm_tracker *tracker)
{
	bm_hash_map_free(&tracker->processes);
	bm_hash_map_free(&tracker->parents);
	bm_hash_map_free(&tracker->valid_from);
	bm_mapped_files_free(&tracker->files);
}
