/* overhead_budget.h: the control loop that finds the shortest sampling period within an overhead budget.
 * Its clock is the target's CPU time, so the period does not change while the target is idle.
 * All times are in nanoseconds. */
#pragma once
#include <stdint.h>

struct bm_budget {
	double fraction;       /* of the target's CPU time */
	double max_period;     /* the upper limit of the period */
	double sample_cost;    /* a moving average */
	double overrun;	       /* the accumulated cost above the budget */
	double burst_capacity; /* the burst cost that can still be excluded from sample_cost */
};

/* Initializes budget to this fraction of the target's CPU time. startup_cost is the initial overrun. */
void bm_budget_init(struct bm_budget *budget, double fraction, double base_period, double startup_cost);
/* Updates budget with sample_count (> 0) samples that represent cpu_time, and with the costs since the
 * previous call: collector_cost in the collector's threads, and target_cost in the target's. */
void bm_budget_add_cost(struct bm_budget *budget, double collector_cost, double target_cost, double cpu_time,
			uint64_t sample_count);
/* Returns the period that meets budget. It may be shorter than the base period. */
double bm_budget_get_period(const struct bm_budget *budget);
