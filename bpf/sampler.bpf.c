// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* sampler.bpf.c: filters samples by target, and submits them as complete perf records. */
#include "bpf/sampler.h"

#include "bpf/kernel_types.h"

#include <linux/bpf.h>
#include <linux/bpf_perf_event.h>

/* These need the kernel's types first. */
#include <bpf/bpf_core_read.h>
#include <bpf/bpf_helpers.h>
#include <bpf/bpf_tracing.h>

const volatile struct bm_sampler_config config;

#define BM_RECORDS_BRANCH_DETAILS config.copies_stacks
#include "bpf/capture.h"

char LICENSE[] SEC("license") = "Dual MIT/GPL";

/* Set by read_collector_namespace(): the collector's PID namespace and its level, and the BPF clock at that
 * call. */
__u64 collector_namespace, namespace_read_time;
__u32 collector_level;

__u64 lost_samples, lost_targets, cpu_changes;
__u64 timer_period; /* in ns; set by the collector */

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF); /* The collector sets the size. */
} records SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, BM_TARGETS_MAX);
	__type(key, __u32);
	__type(value, __u8);
} targets SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_CGROUP_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, __u32);
} target_cgroup SEC(".maps");

/* Holds on_walk, as the target of a tail call. */
struct {
	__uint(type, BPF_MAP_TYPE_PROG_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, __u32);
} walk_program SEC(".maps");

/* The walk that on_tick or on_resume has initialized for on_walk. */
enum walk_request {
	WALK_REQUEST_NONE,
	WALK_REQUEST_FIRST,
	WALK_REQUEST_SECOND,
};

BM_PER_CPU(walk_requests, enum walk_request);
BM_PER_CPU(sample_buffers, struct bm_branch_stack_sample);

static __always_inline struct task_struct *get_current_task(void)
{
	return (struct task_struct *)bpf_get_current_task();
}

static __always_inline struct upid *get_upid(struct pid *pid, __u32 level)
{
	return (void *)pid + bpf_core_field_offset(struct pid, numbers) +
	       level * bpf_core_type_size(struct upid);
}

/* Returns the ID of task in the collector's PID namespace, or 0 if it has none there. */
static __always_inline __u32 get_thread_id(struct task_struct *task)
{
	struct pid *pid = BPF_CORE_READ(task, thread_pid);
	struct upid *upid = get_upid(pid, collector_level);

	if (!pid || BPF_CORE_READ(pid, level) < collector_level ||
	    (__u64)BPF_CORE_READ(upid, ns) != collector_namespace)
		return 0;
	return BPF_CORE_READ(upid, nr);
}

static __always_inline __u32 get_process_id(struct task_struct *task)
{
	return get_thread_id(BPF_CORE_READ(task, group_leader));
}

/* Sets the pid, tid and time of sample from the current thread. Returns 0 if that is not a target. */
static __always_inline int identify_target(struct bm_sample_record *sample)
{
	if (config.filter == BM_FILTER_CGROUP && bpf_current_task_under_cgroup(&target_cgroup, 0) != 1)
		return 0;

	__u32 pid = get_process_id(get_current_task());

	if (!pid || pid == config.collector_pid)
		return 0;
	if (config.filter == BM_FILTER_PIDS && !bpf_map_lookup_elem(&targets, &pid))
		return 0;
	sample->pid = pid;
	sample->tid = get_thread_id(get_current_task());
	sample->time = bpf_ktime_get_ns();
	return 1;
}

static __always_inline long submit_record(struct bm_sample_record *sample, __u32 type, __u64 size)
{
	int should_wake = bpf_ringbuf_query(&records, BPF_RB_AVAIL_DATA) >= config.wake_bytes;

	sample->header.type = type;
	sample->header.size = size;
	return bpf_ringbuf_output(&records, sample, size,
				  should_wake ? BPF_RB_FORCE_WAKEUP : BPF_RB_NO_WAKEUP);
}

/* Reads the hardware branch stack into record. Returns the size of the record in bytes. */
static __always_inline __u64 read_branches(struct bpf_perf_event_data *ctx, struct bm_branch_sample *record)
{
	__u64 byte_count = bpf_read_branch_records(ctx, record->entries, sizeof(record->entries), 0);

	if (byte_count > sizeof(record->entries)) /* an error code: the PMU provided no branch stack */
		byte_count = 0;
	record->count = byte_count / sizeof(record->entries[0]);
	return __builtin_offsetof(struct bm_branch_sample, entries) + byte_count;
}

/* Fills snapshot for sample, from the interrupted registers in ctx. Returns its size in bytes. */
static __always_inline __u64 copy_sample_stack(struct bpf_perf_event_data *ctx,
					       const struct bm_sample_record *sample,
					       struct bm_stack_snapshot *snapshot)
{
	snapshot->stack_pointer = PT_REGS_SP(&ctx->regs);
	snapshot->frame_pointer = PT_REGS_FP(&ctx->regs);
	snapshot->base_address = snapshot->record_count = snapshot->chunk_count = 0;
	if (sample->header.misc == PERF_RECORD_MISC_USER) {
		reset_mapping_cache();
		bm_copy_stack(snapshot);
	}
	snapshot->nanoseconds = bpf_ktime_get_ns() - sample->time;

	__u64 size = bm_hide_value(bm_get_snapshot_size(snapshot));

	return size < sizeof(*snapshot) ? size : sizeof(*snapshot);
}

/* Submits an IP sample or a hardware sample. Returns 0, which suppresses the kernel's own sample record. */
static __always_inline int submit_sample(struct bpf_perf_event_data *ctx, int copies_stack)
{
	struct bm_branch_sample *record = get_first_value(&sample_buffers);

	if (!record || !identify_target(&record->sample))
		return 0;

	struct bm_sample_record *sample = &record->sample;
	__u64 size = config.reads_branches ? read_branches(ctx, record) : sizeof(*sample);

	sample->ip = PT_REGS_IP(&ctx->regs);
	sample->period =
		config.reads_branches ? BPF_CORE_READ(get_current_task(), utime) : ctx->sample_period;
	/* A counter overflow interrupt can skid into the kernel. */
	sample->header.misc = (__s64)sample->ip < 0 ? PERF_RECORD_MISC_KERNEL : PERF_RECORD_MISC_USER;
	if (copies_stack) {
		size = config.reads_branches ? __builtin_offsetof(struct bm_branch_stack_sample, snapshot)
					     : __builtin_offsetof(struct bm_ip_stack_sample, snapshot);
		size += copy_sample_stack(ctx, sample, (void *)record + size);
	}
	if (submit_record(sample, PERF_RECORD_SAMPLE, size))
		__sync_fetch_and_add(&lost_samples, 1);
	return 0;
}

SEC("perf_event")
int on_sample(struct bpf_perf_event_data *ctx)
{
	return submit_sample(ctx, 0);
}

/* Replaces on_sample if config.copies_stacks is set, so that on_sample needs no newer kernel. */
SEC("perf_event")
int on_stack_sample(struct bpf_perf_event_data *ctx)
{
#ifdef __TARGET_ARCH_x86
	submit_sample(ctx, 1);
#endif
	return 0;
}

/* Submits the finished walk as a record of type. Returns 0 if it is lost. The steps before and after a walk
 * are subprograms, so that their stack frames do not add to the interpreter's. */
BM_SUBPROG int submit_walk(struct bm_walk *walk, __u32 type)
{
	if (!walk)
		return 0;
	if (walk->end == BM_END_UNTRANSLATED)
		request_translation(walk, get_sample(walk)->pid);

	__u64 size = __builtin_offsetof(struct bm_walk_record, path.branches) +
		     walk->path.count * sizeof(walk->path.branches[0]);

	/* A walk does not write to the process, so the stack is still that of the sample. */
	if (config.copies_stacks) {
		bm_copy_stack(&walk->stack.snapshot);
		size = __builtin_offsetof(struct bm_walk_record, stack.snapshot) +
		       bm_get_snapshot_size(&walk->stack.snapshot);
	}
	walk->path.nanoseconds = bpf_ktime_get_ns() - walk->start_time;
	size = bm_hide_value(size);
	if (size <= sizeof(struct bm_walk_record) && !submit_record(get_sample(walk), type, size))
		return 1;
	if (type != BM_RECORD_CAPTURED_WALK) /* Otherwise the provisional walk remains valid. */
		__sync_fetch_and_add(&lost_samples, 1);
	return 0;
}

/* Initializes the first walk of a sample. on_walk runs it in the same interrupt, when the timer's callback
 * has returned. Returns 0, which suppresses the kernel's own sample record. */
SEC("perf_event")
int on_tick(struct bpf_perf_event_data *ctx)
{
#ifdef __TARGET_ARCH_x86
	enum walk_request *request = get_first_value(&walk_requests);
	struct bm_walk *walk = get_walk();

	if (!request || !walk || !identify_target(get_sample(walk)))
		return 0;
	get_sample(walk)->ip = PT_REGS_IP(&ctx->regs);
	get_sample(walk)->period = ctx->sample_period;
	get_sample(walk)->header.misc = PERF_RECORD_MISC_USER;
	bm_walk_reset(walk);
	bm_walk_set_registers(walk, &ctx->regs);
	bm_walk_start(walk, ctx->regs.cs);
	walk->start_time = get_sample(walk)->time;
	walk->timeout = WALK_TIMEOUT;
	/* If the next tick is due when the interrupt ends, the kernel runs the timer again at once, and after
	 * a few such rounds takes that for a hang and stops all timers of the CPU for milliseconds. */
	walk->max_timeout = timer_period * 2 / 3;
	if (walk->max_timeout > WALK_TIMEOUT_MAX)
		walk->max_timeout = WALK_TIMEOUT_MAX;
	*request = WALK_REQUEST_FIRST;
#endif
	return 0;
}

/* Initializes the second walk of a sample, and continues in on_walk. Runs whenever the kernel has restored a
 * thread's vector registers. The collector attaches this program only while a process needs captures. */
SEC("raw_tp/x86_fpu_regs_activated")
int on_resume(struct bpf_raw_tracepoint_args *ctx)
{
#ifdef __TARGET_ARCH_x86
	__u32 kernel_tid = (__u32)bpf_get_current_pid_tgid();
	const struct pending_capture *pending = get_pending_slot(kernel_tid);

	if (!pending || pending->kernel_tid != kernel_tid)
		return 0;

	enum walk_request *request = get_first_value(&walk_requests);
	struct bm_walk *walk = get_walk();

	if (!request || !walk)
		return 0;
	walk->start_time = bpf_ktime_get_ns();
	/* This walk computes what the first one skipped, and is useful only if it gets further. */
	walk->timeout = walk->max_timeout = WALK_TIMEOUT_MAX;
	if (!load_saved_state(walk, ctx->args[0]))
		return 0;
	*request = WALK_REQUEST_SECOND;
	bpf_tail_call(ctx, &walk_program, 0);
	*request = WALK_REQUEST_NONE;
#endif
	return 0;
}

/* Runs and submits the requested walk. Only this program contains the interpreter, because verifying it is
 * most of the collector's startup cost. It is a tracepoint program so that on_resume can tail-call it. */
SEC("raw_tp/hrtimer_expire_exit")
int on_walk(struct bpf_raw_tracepoint_args *ctx)
{
#ifdef __TARGET_ARCH_x86
	enum walk_request *request = get_first_value(&walk_requests);

	if (!request || *request == WALK_REQUEST_NONE)
		return 0;

	int is_second_walk = *request == WALK_REQUEST_SECOND;
	struct bm_walk *walk = get_walk();

	*request = WALK_REQUEST_NONE;
	if (!walk)
		return 0;

	int is_skipped =
		!is_second_walk && should_skip_first_walk(get_sample(walk)->pid) && wake_preemptor(ctx, walk);

	if (is_skipped) {
		if (config.copies_stacks)
			reset_mapping_cache();
		bm_end_walk(walk, BM_END_UNKNOWN_CONDITION);
		bm_walk_finish(walk);
	} else {
		run_walk(walk);
	}
	if (is_second_walk) {
		evaluate_second_walk(walk);
		submit_walk(walk, BM_RECORD_CAPTURED_WALK);
	} else if (!is_skipped && !(evaluate_first_walk(walk) && wake_preemptor(ctx, walk))) {
		submit_walk(walk, BM_RECORD_WALK);
	} else if (submit_walk(walk, BM_RECORD_PROVISIONAL_WALK)) {
		add_pending_capture(walk, !is_skipped);
	}
#endif
	return 0;
}

SEC("raw_tp/sched_process_fork")
int on_fork(struct bpf_raw_tracepoint_args *ctx)
{
	__u32 parent = get_process_id((void *)ctx->args[0]), child = get_process_id((void *)ctx->args[1]);
	__u8 present = 1;

	if (!child || child == parent)
		return 0;
	if (!bpf_map_lookup_elem(&targets, &parent))
		bpf_map_delete_elem(&targets, &child); /* The PID may be reused from a target. */
	else if (bpf_map_update_elem(&targets, &child, &present, BPF_ANY))
		__sync_fetch_and_add(&lost_targets, 1);
	return 0;
}

SEC("raw_tp/sched_process_exit")
int on_task_exit(void)
{
	struct task_struct *task = get_current_task();

	if (!BPF_CORE_READ(task, signal, live.counter)) {
		__u32 pid = get_process_id(task);

		bpf_map_delete_elem(&targets, &pid);
	}
	return 0;
}

/* exec renames its task just before the sideband records are written. Reporting cgroup members here lets the
 * collector keep the mappings of a process that exits before /proc can be read. */
SEC("raw_tp/task_rename")
int on_rename(void)
{
	struct bm_sample_record record = {};

	if (identify_target(&record))
		submit_record(&record, BM_RECORD_MEMBER, sizeof(record));
	return 0;
}

/* Runs after each CPU hotplug step, including those of a suspend. */
SEC("raw_tp/cpuhp_exit")
int on_cpu_change(void)
{
	__sync_fetch_and_add(&cpu_changes, 1);
	return 0;
}

/* The collector runs this once in its own context, because /proc does not expose its PID namespace level. */
SEC("raw_tp")
int read_collector_namespace(void)
{
	struct task_struct *task = get_current_task();
	struct pid *pid = BPF_CORE_READ(task, thread_pid);
	__u32 level = BPF_CORE_READ(pid, level);
	struct upid *upid = get_upid(pid, level);

	collector_level = level;
	collector_namespace = (__u64)BPF_CORE_READ(upid, ns);
	namespace_read_time = bpf_ktime_get_ns();
	return 0;
}
