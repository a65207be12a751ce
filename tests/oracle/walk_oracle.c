/* walk_oracle SAMPLES GAP_US CMD...: checks the walker against the CPU.
 *
 * It stops the command at random intervals with a mean of GAP_US, walks one thread, and single-steps it while
 * all others stay stopped. After SAMPLES walks, or when the command exits, it prints the results as JSON.
 * Exit status: 0 no differences, 1 differences or an error, 2 usage error, 77 ptrace is not permitted. */
#include "collector/process/procfs.h"
#include "collector/ptrace/sigchld_wait.h"
#include "collector/walk/user_walker.h"
#include "common/error.h"
#include "common/profile/statistics.h"
#include "common/util.h"
#include "tests/oracle/replay.h"

#include <stdio.h>

constexpr size_t EARLY_ENDS_MAX = 25;
constexpr int STATUS_SKIPPED = 77;

struct results {
	json_int_t walk_count, branches, signal_count, clock_update_count, ends[BM_ENDS];
	json_t *differences;
	json_t *early_ends; /* the locations at which walks ended early, keyed by name */
};

/* One walk and its replay on the CPU. */
struct trial {
	pid_t tid;
	uint64_t ip;
	struct bm_walk_path path;
	struct replay replay;
	bool has_clock_update; /* The kernel changed [vvar] between the walk and the end of the replay. */
};

static const char *get_end_name(unsigned end)
{
	return bm_stat_info[BM_STAT_END_FULL_DEPTH + end - BM_END_FULL_DEPTH].name;
}

static json_t *describe_branch(pid_t tid, struct bm_walk_branch branch)
{
	return json_pack("{so so}", "from", replay_format_address(tid, branch.from), "to",
			 replay_format_address(tid, branch.to));
}

static json_t *describe_difference(const struct trial *trial)
{
	const struct bm_walk_path *path = &trial->path;
	const struct replay *replay = &trial->replay;
	pid_t tid = trial->tid;
	json_t *walked = replay->match_count < path->count
				 ? describe_branch(tid, path->branches[replay->match_count])
				 : json_null();

	return json_pack("{so si so so ss so so}", "start", replay_format_address(tid, trial->ip), "matched",
			 (int)replay->match_count, "walked", walked, "actual",
			 describe_branch(tid, replay->actual), "end", get_end_name(path->end), "last_ip",
			 replay_format_address(tid, path->last_ip), "code",
			 replay_disassemble_history(replay, tid));
}

static json_int_t get_count(const json_t *location)
{
	return json_integer_value(json_object_get(location, "count"));
}

static void record_early_end(struct results *results, const struct trial *trial)
{
	json_t *name = replay_format_address(trial->tid, trial->path.last_ip);
	json_t *location = json_object_get(results->early_ends, json_string_value(name));

	if (!location) {
		location = json_pack("{sO si ss so}", "place", name, "count", 0, "end",
				     get_end_name(trial->path.end), "code",
				     replay_disassemble_history(&trial->replay, trial->tid));
		json_object_set_new(results->early_ends, json_string_value(name), location);
	}
	json_object_set_new(location, "count", json_integer(get_count(location) + 1));
	json_decref(name);
}

static void record_trial(struct results *results, const struct trial *trial)
{
	results->walk_count++;
	results->branches += trial->path.count;
	results->ends[trial->path.end]++;
	if (trial->replay.result == REPLAY_MISMATCH && trial->replay.is_in_vdso && trial->has_clock_update)
		results->clock_update_count++;
	else if (trial->replay.result == REPLAY_MISMATCH)
		json_array_append_new(results->differences, describe_difference(trial));
	else if (trial->replay.result == REPLAY_SIGNALLED)
		results->signal_count++;
	else if (trial->path.end != BM_END_FULL_DEPTH)
		record_early_end(results, trial);
}

static json_t *extract_top_early_ends(json_t *early_ends)
{
	json_t *top = json_array();

	while (json_object_size(early_ends) && json_array_size(top) < EARLY_ENDS_MAX) {
		const char *name, *max_name = nullptr;
		json_int_t max_count = 0;
		json_t *location;

		json_object_foreach(early_ends, name, location)
		{
			if (get_count(location) > max_count) {
				max_count = get_count(location);
				max_name = name;
			}
		}
		json_array_append(top, json_object_get(early_ends, max_name));
		json_object_del(early_ends, max_name);
	}
	return top;
}

static void print_results(struct results *results)
{
	json_t *ends = json_object();

	for (int end = BM_END_FULL_DEPTH; end < BM_ENDS; end++)
		if (results->ends[end])
			json_object_set_new(ends, get_end_name(end), json_integer(results->ends[end]));

	json_t *report = json_pack("{sI sO sI sI sf so so}", "walks", results->walk_count, "differences",
				   results->differences, "cut_short_by_signal", results->signal_count,
				   "cut_short_by_clock_update", results->clock_update_count, "mean_depth",
				   (double)results->branches / (double)MAX(results->walk_count, 1), "ends",
				   ends, "early_ends", extract_top_early_ends(results->early_ends));

	json_dumpf(report, stdout, JSON_INDENT(1) | JSON_REAL_PRECISION(5));
	putchar('\n');
	json_decref(report);
}

static void locate_vdso(struct tracee *tracee, pid_t tid)
{
	struct bm_proc_maps maps = {};
	struct bm_error ignored;

	bm_proc_read_thread_maps((uint32_t)tid, &maps, &ignored);
	bm_vec_each(mapping, &maps.mappings) {
		if (!strcmp(mapping->name, "[vdso]")) {
			tracee->vdso_start = mapping->fixed.map.start;
			tracee->vdso_size = mapping->fixed.map.length;
		}
	}
	bm_proc_free_maps(&maps);
}

static int run_trials(struct tracee *tracee, json_int_t sample_count, uint64_t interval,
		      struct results *results, struct bm_error *err)
{
	uint32_t pid = (uint32_t)tracee->child.pid;
	struct bm_walker *walker = nullptr;
	int rc = bm_walker_new(&walker, err);

	for (uint64_t iteration = 1; !rc && results->walk_count < sample_count && !tracee->child.has_exited;
	     iteration++) {
		struct user_regs_struct regs;
		struct tracee_thread *thread =
			tracee_run_for(tracee, interval / 2 + bm_hash_u64(iteration) % interval, &regs);

		if (!thread)
			continue;

		struct trial trial = { .tid = thread->tid, .ip = regs.rip };

		locate_vdso(tracee, trial.tid);
		bm_walker_evict_process(walker, pid);

		uint64_t coarse_time = bm_read_clock(CLOCK_MONOTONIC_COARSE);

		rc = bm_walker_walk_thread(walker, pid, (uint32_t)trial.tid, &regs, &trial.path, err);
		if (!rc) {
			trial.replay = replay_path(tracee, thread, trial.ip, &trial.path,
						   bm_walker_get_timestamp_counter(walker));
			trial.has_clock_update = bm_read_clock(CLOCK_MONOTONIC_COARSE) != coarse_time;
			record_trial(results, &trial);
		}
	}
	bm_walker_free(walker);
	return rc;
}

int main(int argc, char **argv)
{
	long sample_count = argc > 3 ? strtol(argv[1], nullptr, 10) : 0,
	     interval = argc > 3 ? strtol(argv[2], nullptr, 10) : 0;

	if (sample_count <= 0 || interval <= 0) {
		fputs("usage: walk_oracle SAMPLES GAP_US CMD...\n", stderr);
		return 2;
	}

	struct results results = { .differences = json_array(), .early_ends = json_object() };
	struct tracee tracee = {};
	struct bm_error err;
	int rc = tracee_start(&tracee, argv + 3, &err);

	bm_sigchld_block();
	rc = rc ?: run_trials(&tracee, sample_count, (uint64_t)interval * 1000, &results, &err);
	tracee_close(&tracee);
	if (rc)
		fprintf(stderr, "walk_oracle: %s\n", err.message);
	else
		print_results(&results);

	int status = rc == -EPERM ? STATUS_SKIPPED : rc || json_array_size(results.differences);

	json_decref(results.differences);
	json_decref(results.early_ends);
	return status;
}
