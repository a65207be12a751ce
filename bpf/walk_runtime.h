/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* walk_runtime.h: runs the interpreter inside a BPF program, on the thread that a timer has interrupted.
 * The collector sets the sizes of the maps, and fills the map `decode_trie`. */
#pragma once
#include "bpf/sampler.h"
#include "bpf/user_memory.h"
#include "bpf/walk/interpreter.h"
#include "bpf/walk/stack_copy.h"

enum {
	/* In ns. A walk has WALK_TIMEOUT plus BRANCH_TIMEOUT for each branch that it has recorded. Code with
	 * few branches therefore truncates it, but a slow CPU or cold caches do not. */
	WALK_TIMEOUT = 140000,
	BRANCH_TIMEOUT = 2000,
	WALK_TIMEOUT_MAX = WALK_TIMEOUT + BM_WALK_DEPTH * BRANCH_TIMEOUT,
	PREFETCH_IDLE_TIME = 1000000, /* ns without a walk, after which the trie is prefetched */
	WALK_FUEL = 160,	      /* between two clock reads */
	WALK_RUNS_MAX = 1024,
	USER_PAGE_SIZE = 4096,
	PREFETCH_BATCH = 32, /* offsets for each bpf_loop() iteration */
};

#define CALIBRATION_AGE_MAX 8000000000ull /* ns */

BM_ARRAY(walks, sizeof(struct bm_walk), 0); /* indexed by CPU; too large for a per-CPU map */
BM_ARRAY(decode_trie, sizeof(__u64), BPF_F_MMAPABLE);

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, 1 << 16);
} collector_requests SEC(".maps");

/* To clear the decode trie, the collector sets walks_paused and waits for walks_running to reach 0. */
__u64 walks_running, walks_paused;

/* Double-buffered: the collector writes the inactive entry, and then sets tsc_calibration_index. */
struct bm_tsc_calibration tsc_calibrations[2];
__u32 tsc_calibration_index;

/* Implements the host function of memory.h; rejects device memory. size is at most USER_PAGE_SIZE. */
BM_INLINE int bm_host_read(struct bm_walk *walk, void *buffer, __u32 size, __u64 address)
{
	__u64 last = address + size - 1;

	(void)walk;
	if (!is_normal_memory(address) || ((address ^ last) >= USER_PAGE_SIZE && !is_normal_memory(last)))
		return -1;
	return (int)bpf_probe_read_user(buffer, size, (const void *)address);
}

/* Implements the host function of stack_copy.h. */
BM_INLINE int bm_host_read_stack(struct bm_stack_snapshot *snapshot, void *buffer, __u32 size, __u64 address)
{
	(void)snapshot;
	return bm_host_read(0, buffer, size, address);
}

/* Implements the host function of memory.h. */
BM_INLINE const struct bm_decode_trie *bm_host_get_trie(const struct bm_walk *walk)
{
	(void)walk;
	return get_first_value(&decode_trie);
}

/* Returns the walk state of this CPU, or NULL. */
BM_INLINE struct bm_walk *get_walk(void)
{
	__u32 cpu = bpf_get_smp_processor_id();

	return bpf_map_lookup_elem(&walks, &cpu);
}

/* Returns the sample of walk. It directly precedes walk->path, so that both are submitted without a copy. */
BM_INLINE struct bm_sample_record *get_sample(struct bm_walk *walk)
{
	return (struct bm_sample_record *)&walk->path - 1;
}

#ifdef __TARGET_ARCH_x86
/* bpf_loop() callback: runs one batch of instructions. Returns 1 if the walk has ended or timed out. */
static long continue_walk(__u64 index, struct bm_walk **context)
{
	struct bm_walk *walk = *context;

	(void)index;
	if (!bm_walk_run(walk))
		return 1;
	if (walk->fuel > 0)
		return 0;
	walk->fuel = WALK_FUEL;

	__u64 elapsed = bpf_ktime_get_ns() - walk->start_time;

	return elapsed > walk->max_timeout ||
	       elapsed > walk->timeout + (__u64)walk->path.count * BRANCH_TIMEOUT;
}

/* bpf_loop() callback: reads PREFETCH_BATCH trie offsets that recent walks used. The trie is evicted from the
 * CPU caches within milliseconds; prefetching overlaps the misses that a walk would take serially. */
static long prefetch_trie(__u64 index, struct bm_walk **context)
{
	const struct bm_walk *walk = *context;
	const volatile __u8 *trie = (const void *)bm_host_get_trie(walk);
	const __u32 *offsets =
		&walk->recent_offsets[bm_wrap_index(index, BM_RECENT_OFFSETS / PREFETCH_BATCH) *
				      PREFETCH_BATCH];

#pragma unroll
	for (int i = 0; trie && i < PREFETCH_BATCH; i++) {
		__u64 offset = bm_hide_value(offsets[i]);

		if (offset < sizeof(struct bm_decode_trie))
			(void)trie[offset];
	}
	return 0;
}

/* Initializes the timestamp counter, FS base, fuel and mapping cache. */
BM_SUBPROG int prepare_walk(struct bm_walk *walk)
{
	if (!walk)
		return 0;

	const struct bm_tsc_calibration *calibration =
		&tsc_calibrations[bm_wrap_index(tsc_calibration_index, 2)];
	__u64 age = walk->start_time - calibration->time;

	if (calibration->scale && age < CALIBRATION_AGE_MAX)
		walk->timestamp_counter =
			bm_make_known(calibration->counter + (age * calibration->scale >> BM_TSC_SCALE_BITS));
	/* The kernel saves fsbase on a context switch, so it misses only a WRFSBASE since then. */
	walk->fs_base = BPF_CORE_READ((struct task_struct *)bpf_get_current_task(), thread.fsbase);
	walk->fuel = WALK_FUEL;
	reset_mapping_cache();
	return 1;
}

/* Walks the current thread from the registers in walk, and stores the result in walk->path. The caller has
 * set walk->start_time and the timeouts. */
BM_INLINE void run_walk(struct bm_walk *walk)
{
	struct bm_walk *context = walk;

	prepare_walk(walk);
	if (walk->start_time > walk->prefetch_time)
		bpf_loop(BM_RECENT_OFFSETS / PREFETCH_BATCH, prefetch_trie, &context, 0);
	walk->prefetch_time = walk->start_time + WALK_TIMEOUT + PREFETCH_IDLE_TIME;
	__sync_fetch_and_add(&walks_running, 1);
	if (*(volatile __u64 *)&walks_paused)
		bm_end_walk(walk, BM_END_UNTRANSLATED);
	else if (!walk->end)
		bpf_loop(WALK_RUNS_MAX, continue_walk, &context, 0);
	__sync_fetch_and_add(&walks_running, -1);
	bm_walk_finish(walk);
}
#endif

/* Requests a translation of the instruction at walk->ip in process pid from the collector. */
BM_INLINE void request_translation(const struct bm_walk *walk, __u32 pid)
{
	struct bm_translation_request request = { walk->ip, pid, 0 };

	bpf_ringbuf_output(&collector_requests, &request, sizeof(request), 0);
}
