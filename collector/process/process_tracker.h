/* process_tracker.h: filters system-wide records down to those of the target processes.
 * Input must be in time order. Each output sample follows the records that describe its process; if the
 * sideband lacks them, an exec and its mappings are synthesized from /proc. */
#pragma once
#include "collector/process/mapped_files.h"
#include "common/error.h"

struct bm_tracker {
	/* The owner sets the fields up to clock_offset, and zeroes the others. */
	bm_record_fn *sink;
	void *context;
	/* If not NULL, receives each record before sink does, and MMAP2 records with their inode numbers. */
	bm_record_fn *observer;
	void *observer_context;
	const struct bm_logger *logger;
	bool tracks_all;
	uint32_t own_pid;
	uint64_t clock_offset; /* the clock of the records minus CLOCK_MONOTONIC */

	struct bm_hash_map processes; /* PID to state */
	struct bm_hash_map parents;   /* PID to parent PID, if the FORK record was seen */
	/* PID to the time at which /proc was read after a loss. The mappings are valid only from then on. */
	struct bm_hash_map valid_from;
	uint64_t loss_end; /* Mapping records may be missing up to this time; 0 if no loss is in progress. */
	struct bm_mapped_files files;
	bool has_warned_maps, has_warned_files;
};

/* Tracks the running process pid, and describes it with timestamp 0. Returns 0 or -errno. */
int bm_tracker_add_running(struct bm_tracker *tracker, uint32_t pid, struct bm_error *err);
/* Tracks the suspended process pid from its next exec on. Returns 0 or -ENOMEM. */
int bm_tracker_add_suspended(struct bm_tracker *tracker, uint32_t pid, struct bm_error *err);
/* A bm_record_fn whose context is the tracker. From a LOST record on, samples get the mode
 * BM_MISC_MAPPINGS_LOST until their process has been described again. */
int bm_tracker_process_record(void *context, const struct perf_event_header *record, struct bm_error *err);
/* Describes each process again at its next sample. Call it when the reader has missed sideband records. */
void bm_tracker_invalidate(struct bm_tracker *tracker);
/* Removes the processes that the previous sweep found to have exited, whose records must have been processed
 * by now, and emits an EXIT record at time for each. Returns 0 or -errno. */
int bm_tracker_sweep(struct bm_tracker *tracker, uint64_t time, struct bm_error *err);
/* Frees the tables of tracker. */
void bm_tracker_free(struct bm_tracker *tracker);
