/* rate_controller.h: limits the cost of sampling to a budget, without biasing the counts.
 *
 * Every sample record represents the same CPU time, the base period, which apart from jitter is also the
 * shortest period used. A sample that was taken at a longer period is written more than once. For hardware
 * samples, periods are nominal times that map to branch counts: see hardware_period.h. */
#pragma once
#include "bpf/sampler.h"
#include "bpf/walk/machine/path.h"
#include "collector/stack/call_chain.h"
#include "common/perf_record_builder.h"

struct bm_rate_controller;

struct bm_rate_options {
	enum bm_source source;
	bool has_call_stacks;
	double budget;		/* a fraction of the target's CPU time; 0: use frequency instead */
	unsigned frequency;	/* samples per second of a busy CPU, if there is no budget */
	uint64_t nominal_cost;	/* of one sample, in ns; sets the base period. 0: the source's default */
	unsigned max_frequency; /* limits the frequency under a budget; 0: only the built-in limit */
	unsigned max_hardware_frequency; /* an additional limit for BM_SOURCE_HARDWARE; 0: none */
	uint64_t (*read_cpu_time)(void); /* of this process, in ns; NULL: clock_gettime() */
};

/* Returns the base period for options, in ns. */
uint64_t bm_rate_get_base_period(const struct bm_rate_options *options);

/* Returns a controller, with a copy of options, that the caller owns; NULL if allocation fails. */
struct bm_rate_controller *bm_rate_controller_new(const struct bm_rate_options *options);
/* Frees controller, which may be NULL. */
void bm_rate_controller_free(struct bm_rate_controller *controller);

/* Adds nanoseconds of sampling overhead incurred in the target. The controller measures this process
 * itself. */
void bm_rate_add_cost(struct bm_rate_controller *controller, uint64_t nanoseconds);
/* Sets *cost to the total cost of sampling, and *sampled_time to the target CPU time sampled, both in ns. */
void bm_rate_get_stats(const struct bm_rate_controller *controller, uint64_t *cost, uint64_t *sampled_time);
/* Updates the budget and returns the next period, in ns of CPU time; for timers, with new jitter on each
 * call. The cost before the first call is the startup cost, which is recovered gradually. */
uint64_t bm_rate_update_period(struct bm_rate_controller *controller);
/* Keeps the period at or above min_period from now on, or at 32 base periods if that is less. */
void bm_rate_raise_min_period(struct bm_rate_controller *controller, uint64_t min_period);
/* Returns the minimum period set by bm_rate_raise_min_period(), or 0. */
uint64_t bm_rate_get_min_period(const struct bm_rate_controller *controller);

/* Writes sample to sink about once per base period in sample->period, the CPU time that it represents. path,
 * if not NULL, becomes its branch stack; path->nanoseconds is not added to the cost. chain is NULL unless
 * has_call_stacks is set. Returns 0 or the error of sink. */
int bm_rate_emit_sample(struct bm_rate_controller *controller, const struct bm_sample_record *sample,
			const struct bm_walk_path *path, const struct bm_sample_chain *chain,
			bm_record_fn *sink, void *context, struct bm_error *err);
/* Writes a hardware sample to sink about once per base period in its nominal period. Branches from or to the
 * kernel are removed and a kernel IP becomes 0, so that no kernel address leaves the collector. chain is NULL
 * unless has_call_stacks is set. Returns 0 or the error of sink. */
int bm_rate_emit_hardware_sample(struct bm_rate_controller *controller, const struct bm_branch_sample *sample,
				 const struct bm_sample_chain *chain, uint64_t period, bm_record_fn *sink,
				 void *context, struct bm_error *err);

/* Sets *attr to the event description that matches the emitted records. For a hardware source, *attr must
 * hold the event as it was opened; otherwise its contents are ignored. */
void bm_rate_describe_event(const struct bm_rate_controller *controller, struct perf_event_attr *attr);
