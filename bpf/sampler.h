/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* sampler.h: the interface between the BPF programs and the collector. */
#pragma once
#include "bpf/walk/machine/stack_snapshot.h"
#include "bpf/walk/machine/xsave_layout.h"

#include <linux/perf_event.h>
#include <linux/types.h>

enum {
	BM_BRANCHES_MAX = 64,	/* the largest hardware branch stack, Arm's BRBE */
	BM_TARGETS_MAX = 32768, /* concurrent target processes with BM_FILTER_PIDS */
};

enum bm_filter {
	BM_FILTER_PIDS,
	BM_FILTER_CGROUP,
	BM_FILTER_ALL,
};

/* Constant at load time, so the verifier eliminates the unused code. */
struct bm_sampler_config {
	__u32 filter; /* enum bm_filter */
	__u32 reads_branches, copies_stacks;
	__u32 collector_pid;
	__u32 wake_bytes; /* The collector is woken only when the ring buffer holds at least wake_bytes. */
};

/* A PERF_RECORD_SAMPLE with IP, TID, TIME and PERIOD. IDs are those of the collector's PID namespace. */
struct bm_sample_record {
	struct perf_event_header header;
	__u64 ip;
	__u32 pid, tid;
	__u64 time, period;
};

/* A struct bm_sample_record with PERF_SAMPLE_BRANCH_STACK. The record ends after count entries. BPF
 * sets sample.period to the thread's user time in ns, from which the collector derives the branch rate. */
struct bm_branch_sample {
	struct bm_sample_record sample;
	__u64 count;
	struct perf_branch_entry entries[BM_BRANCHES_MAX];
};

/* The samples with copies_stacks. Each record ends after the used part of its snapshot. */
struct bm_ip_stack_sample {
	struct bm_sample_record sample;
	struct bm_stack_snapshot snapshot;
};

struct bm_branch_stack_sample {
	struct bm_branch_sample branches;
	struct bm_stack_snapshot snapshot;
};

/* A walk. Without copies_stacks, the record ends after the last branch of path. */
struct bm_walk_record {
	struct bm_sample_record sample;
	struct bm_walk_path path;
	struct bm_walk_stack stack;
};

/* A struct bm_sample_record that only reports its process as a target. The collector does not write it out.
 */
#define BM_RECORD_MEMBER 0x4d42
/* A struct bm_walk_record, which the collector converts to a sample with a branch stack. */
#define BM_RECORD_WALK 0x4d43
/* A BM_RECORD_WALK that a later BM_RECORD_CAPTURED_WALK may replace. */
#define BM_RECORD_PROVISIONAL_WALK 0x4d44
/* A walk from captured registers. Its struct bm_sample_record has the tid and time of the provisional walk.
 */
#define BM_RECORD_CAPTURED_WALK 0x4d45

enum bm_capture_state {
	BM_CAPTURE_OFF, /* until a process needs a capture */
	BM_CAPTURE_ON,
	BM_CAPTURE_UNAVAILABLE,
};

/* Requests a preemptor on cpu. Only its size distinguishes it from a struct bm_translation_request, which
 * uses the same ring buffer. */
struct bm_preemptor_request {
	__u32 cpu;
};

#define BM_TSC_SCALE_BITS 24

/* The timestamp counter had the value `counter` at `time`, measured on the sample clock. */
struct bm_tsc_calibration {
	__u64 time, counter;
	__u64 scale; /* cycles per nanosecond, shifted left by BM_TSC_SCALE_BITS; 0: not calibrated */
};
