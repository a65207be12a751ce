/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* capture.h: captures the vector registers of a sampled thread, which BPF cannot read from the CPU.
 *
 * The kernel saves them on a context switch. So the timer interrupt wakes the preemptor, a real-time thread
 * of the collector on this CPU, and submits a provisional walk. Just before the sampled thread returns to
 * user mode, on any CPU, a second walk starts from the saved state. The collector keeps one of the two
 * walks (collector/sampling/provisional_walks.h). */
#pragma once
#include "bpf/capture_policy.h"
#include "bpf/walk/machine/xsave.h"
#include "bpf/walk_runtime.h"

enum {
	PENDING_SLOTS = 4096,
	FIRST_NORMAL_PRIORITY = 100,		 /* Lower values of task_struct.prio are real-time. */
	PREEMPTOR_REQUEST_INTERVAL = 1000000000, /* ns */
};

/* A sample whose thread is about to be preempted. */
struct pending_capture {
	__u32 kernel_tid; /* in the initial PID namespace; 0 if the slot is free */
	__u32 first_count;
	__u64 first_last_ip; /* 0 if the first walk was skipped */
	struct bm_sample_record sample;
};

struct capture_cpu {
	__u64 request_time;
	struct bm_xsave xsave;
};

/* Indexed by CPU: the perf event that the preemptor polls. */
struct {
	__uint(type, BPF_MAP_TYPE_PERF_EVENT_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, __u32);
} preemptors SEC(".maps");

/* Direct-mapped by thread ID. After a collision, the provisional walk of the evicted sample is final. */
struct pending_captures {
	struct pending_capture slots[PENDING_SLOTS];
};

BM_ARRAY(pending_captures, sizeof(struct pending_captures), 0);
BM_ARRAY(capture_policy, sizeof(struct bm_capture_policy), 0);
BM_PER_CPU(capture_cpus, struct capture_cpu);

/* Set by the collector. */
__u32 capture_state; /* enum bm_capture_state */
struct bm_xsave_layout xsave_layout;

/* Returns the slot that kernel_tid maps to, or NULL. The slot may belong to another thread. */
BM_INLINE struct pending_capture *get_pending_slot(__u32 kernel_tid)
{
	struct pending_captures *pending = get_first_value(&pending_captures);

	return pending ? &pending->slots[bm_wrap_index(kernel_tid, PENDING_SLOTS)] : 0;
}

/* Returns whether the current thread may be preempted for a sample. A real-time thread may not. */
BM_INLINE int is_preemptible(void)
{
	return BPF_CORE_READ((struct task_struct *)bpf_get_current_task(), prio) >= FIRST_NORMAL_PRIORITY;
}

/* Returns whether to skip the first walk for a sample of the current thread, in process pid. Counts a capture
 * that is still pending for the thread as failed. */
BM_SUBPROG int should_skip_first_walk(__u32 pid)
{
	__u32 kernel_tid = (__u32)bpf_get_current_pid_tgid();
	struct bm_capture_policy *policy = get_first_value(&capture_policy);
	struct pending_capture *pending = get_pending_slot(kernel_tid);

	if (!policy || !pending || capture_state != BM_CAPTURE_ON)
		return 0;
	if (pending->kernel_tid == kernel_tid) {
		pending->kernel_tid = 0;
		bm_capture_record_failure(policy, pid);
	}
	return bm_capture_skips_first_walk(policy, pid, bpf_get_prandom_u32()) && is_preemptible();
}

/* Records the finished first walk, and returns whether to repeat it with captured registers. */
BM_SUBPROG int evaluate_first_walk(struct bm_walk *walk)
{
	struct bm_capture_policy *policy = get_first_value(&capture_policy);

	return walk && policy && capture_state != BM_CAPTURE_UNAVAILABLE &&
	       bm_capture_record_first_walk(policy, get_sample(walk)->pid, &walk->path,
					    bpf_get_prandom_u32()) &&
	       is_preemptible();
}

/* Requests a preemptor on this CPU if process pid needs one. Returns whether a request was submitted. */
BM_SUBPROG int request_preemptor(__u32 pid)
{
	struct bm_capture_policy *policy = get_first_value(&capture_policy);
	struct capture_cpu *cpu = get_first_value(&capture_cpus);
	struct bm_preemptor_request request = { bpf_get_smp_processor_id() };
	__u64 now = bpf_ktime_get_ns();

	if (!policy || !cpu || !bm_capture_is_in_demand(policy, pid) ||
	    now - cpu->request_time < PREEMPTOR_REQUEST_INTERVAL)
		return 0;
	cpu->request_time = now;
	return !bpf_ringbuf_output(&collector_requests, &request, sizeof(request), 0);
}

/* Wakes this CPU's preemptor, which runs as soon as the interrupt returns. Returns 0 if there is none. */
BM_INLINE int wake_preemptor(struct bpf_raw_tracepoint_args *ctx, struct bm_walk *walk)
{
	if (capture_state == BM_CAPTURE_ON &&
	    !bpf_perf_event_output(ctx, &preemptors, BPF_F_CURRENT_CPU, &walk->end, sizeof(walk->end)))
		return 1;
	request_preemptor(get_sample(walk)->pid);
	return 0;
}

/* Marks the current thread for a second walk of the sample in walk. Returns 1 on success. */
BM_SUBPROG int add_pending_capture(struct bm_walk *walk, __u32 has_first_walk)
{
	__u32 kernel_tid = (__u32)bpf_get_current_pid_tgid();
	struct pending_capture *pending = get_pending_slot(kernel_tid);

	if (!walk || !pending)
		return 0;
	pending->sample = *get_sample(walk);
	pending->first_count = walk->path.count;
	pending->first_last_ip = has_first_walk ? walk->path.last_ip : 0;
	pending->kernel_tid = kernel_tid;
	return 1;
}

#ifdef __TARGET_ARCH_x86
/* The saved user registers of the current thread. Their layout is ABI, so no relocation applies. */
BM_PER_CPU(saved_registers, struct pt_regs);

/* Initializes walk for the second walk of the current thread, whose struct fpu is at fpu_address. Returns 0
 * if the thread does not resume at the sampled IP, as when it was preempted late or enters a signal
 * handler. */
BM_SUBPROG int load_saved_state(struct bm_walk *walk, __u64 fpu_address)
{
	__u32 kernel_tid = (__u32)bpf_get_current_pid_tgid();
	struct pending_capture *pending = get_pending_slot(kernel_tid);
	struct bm_capture_policy *policy = get_first_value(&capture_policy);
	struct capture_cpu *cpu = get_first_value(&capture_cpus);
	struct pt_regs *regs = get_first_value(&saved_registers);

	if (!walk || !pending || !policy || !cpu || !regs)
		return 0;
	*get_sample(walk) = pending->sample;
	pending->kernel_tid = 0;

	struct fpstate *state = BPF_CORE_READ((struct fpu *)fpu_address, fpstate);
	__u64 size = BPF_CORE_READ(state, size);

	if (size > BM_XSAVE_SIZE)
		size = BM_XSAVE_SIZE;
	cpu->xsave.size = size;
	cpu->xsave.layout = xsave_layout;
	bm_walk_reset(walk);
	if (bpf_probe_read_kernel(cpu->xsave.bytes, size,
				  (void *)state + bpf_core_field_offset(struct fpstate, regs)) ||
	    bpf_probe_read_kernel(regs, sizeof(*regs),
				  (void *)bpf_task_pt_regs(bpf_get_current_task_btf())) ||
	    regs->rip != get_sample(walk)->ip || !bm_walk_load_xsave(walk, &cpu->xsave)) {
		bm_capture_record_failure(policy, get_sample(walk)->pid);
		return 0;
	}
	bm_walk_set_registers(walk, regs);
	return bm_walk_start(walk, regs->cs);
}

/* Updates the capture statistics with the finished second walk. Returns 0. */
BM_SUBPROG int evaluate_second_walk(struct bm_walk *walk)
{
	struct pending_capture *pending = get_pending_slot((__u32)bpf_get_current_pid_tgid());
	struct bm_capture_policy *policy = get_first_value(&capture_policy);

	if (walk && pending && policy && pending->first_last_ip)
		bm_capture_record_second_walk(policy, get_sample(walk)->pid, pending->first_last_ip,
					      pending->first_count, &walk->path);
	return 0;
}
#endif
