/* statistics.h: the counters of a profile: samples read, dropped and lost, and walk end reasons. */
#pragma once
#include <stdint.h>

/* Each entry is (constant, group, name, description). Group and name are stored in files and are keys of the
 * JSON report, so they must not change. */
#define BM_STATS(X)                                                                                          \
	X(SAMPLES, "", "samples", "samples read")                                                            \
	X(BRANCH_ENTRIES, "", "branch_entries", "branch entries read")                                       \
	X(WALKS, "", "walks", "walks")                                                                       \
	X(WALK_BRANCHES, "", "walk_branches", "branches that walks found")                                   \
	X(REPEATED_SAMPLES, "", "repeated_samples", "samples that repeat the one before")                    \
	X(EMPTY_STACKS, "", "empty_stacks", "hardware samples without a branch")                             \
	X(CALL_STACKS, "", "call_stacks", "samples with a call stack")                                       \
	X(DROPPED_NO_PROCESS, "dropped", "unknown_process", "from a process with no recorded mappings")      \
	X(DROPPED_UNMAPPED, "dropped", "unmapped", "at addresses that no recorded mapping covers")           \
	X(DROPPED_ANONYMOUS, "dropped", "anonymous_code", "in code that comes from no file, as from a JIT")  \
	X(DROPPED_GUEST, "dropped", "guest", "from a virtual machine or the hypervisor")                     \
	X(DROPPED_NO_ADDRESS, "dropped", "no_address", "with neither an address nor a branch")               \
	X(DROPPED_UNKNOWN_EVENT, "dropped", "unknown_event", "of an event that the file does not describe")  \
	X(DROPPED_OTHER_EVENT, "dropped", "other_event", "of another event")                                 \
	X(DROPPED_OTHER_PID, "dropped", "other_pid", "from a process that --pid leaves out")                 \
	X(DROPPED_OTHER_TIME, "dropped", "other_time", "at a time that --time leaves out")                   \
	X(DROPPED_OVER_LIMIT, "dropped", "over_limit", "beyond --max-samples")                               \
	X(DROPPED_NOT_RETIRED, "dropped", "not_retired", "of instructions that never retired")               \
	X(DROPPED_DAMAGED, "dropped", "damaged_trace", "in trace records that are cut off or invalid")       \
	X(DROPPED_LOST_MAPPINGS, "dropped", "lost_mappings", "taken while mapping records were lost")        \
	X(SKIPPED_REPEATED, "skipped_entries", "repeated_newest", "that the hardware recorded twice")        \
	X(SKIPPED_WRONG_PATH, "skipped_entries", "wrong_path", "speculated and never retired")               \
	X(LOST_KERNEL, "lost", "kernel_buffer", "in a full kernel buffer")                                   \
	X(LOST_RING, "lost", "ring_full", "in a full ring file")                                             \
	X(LOST_BATCHES, "lost", "damaged_batches", "whole batches that were damaged in a ring file")         \
	X(GAP_TRUNCATED, "trace_gaps", "truncated", "where the trace buffer was full")                       \
	X(GAP_PARTIAL, "trace_gaps", "partial", "where the hardware left the data incomplete")               \
	X(GAP_COLLISION, "trace_gaps", "collision", "where samples collided and some were not taken")        \
	BM_WALK_END_STATS(X)

/* In the order of the values of bm_sample_tag.end, which start at 1. */
#define BM_WALK_END_STATS(X)                                                                                 \
	X(END_FULL_DEPTH, "walk_ends", "full_depth", "at the full depth")                                    \
	X(END_UNKNOWN_CONDITION, "walk_ends", "unknown_condition",                                           \
	  "at a branch that depends on an unknown value")                                                    \
	X(END_UNKNOWN_TARGET, "walk_ends", "unknown_target", "at a jump to an unknown address")              \
	X(END_UNKNOWN_STORE, "walk_ends", "unknown_store", "at a store to an unknown address")               \
	X(END_SYSTEM_CALL, "walk_ends", "system_call", "at a system call")                                   \
	X(END_UNREADABLE, "walk_ends", "unreadable", "at memory that could not be read")                     \
	X(END_INSTRUCTION, "walk_ends", "instruction", "at an instruction that cannot be followed")          \
	X(END_UNTRANSLATED, "walk_ends", "untranslated",                                                     \
	  "at a kind of instruction that was not translated yet")                                            \
	X(END_JIT, "walk_ends", "jit", "in code that comes from no file")                                    \
	X(END_TIME_LIMIT, "walk_ends", "time_limit", "at the time limit")                                    \
	X(END_MEMORY_LIMIT, "walk_ends", "memory_limit", "at the limit of memory touched")

enum bm_stat {
#define X(constant, group, name, description) BM_STAT_##constant,
	BM_STATS(X)
#undef X
	BM_STAT_COUNT
};

constexpr int BM_WALK_END_COUNT = BM_STAT_COUNT - BM_STAT_END_FULL_DEPTH;

/* Returns whether end, a value of bm_sample_tag.end, is a known reason to stop before the full depth. */
static inline bool bm_is_early_end(uint64_t end)
{
	return end > 1 && end <= BM_WALK_END_COUNT;
}

struct bm_stat_info {
	const char *group, *name, *description;
};

extern const struct bm_stat_info bm_stat_info[BM_STAT_COUNT];

struct bm_stats {
	uint64_t values[BM_STAT_COUNT];
};

/* Adds each counter of part to sum, saturating. */
void bm_stats_add(struct bm_stats *sum, const struct bm_stats *part);
/* Returns the sum of the counters of stats in group, such as "dropped". */
uint64_t bm_stats_sum_group(const struct bm_stats *stats, const char *group);

/* Returns the mean number of taken branches per walk; 0 if there are no walks. */
static inline double bm_stats_get_mean_depth(const struct bm_stats *stats)
{
	uint64_t walks = stats->values[BM_STAT_WALKS];

	return walks ? (double)stats->values[BM_STAT_WALK_BRANCHES] / (double)walks : 0;
}
