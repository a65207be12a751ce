#include "collector/rate/overhead_budget.h"

#include "common/util.h"

#define SECOND ((double)BM_SECOND)
#define SMOOTHING_TIME (0.25 * SECOND)
/* An overrun is recovered over RECOVERY_TIME, using at most RECOVERY_FRACTION of the budget. */
#define RECOVERY_TIME (10 * SECOND)
#define RECOVERY_FRACTION 0.5
/* The accumulated overrun and underrun are limited to the budget for these amounts of CPU time. */
#define OVERRUN_TIME_MAX (120 * SECOND)
#define UNDERRUN_TIME_MAX SECOND
/* The collector's part of the cost above this multiple of the estimate counts as a burst, as when new code is
 * translated. */
#define BURST_FACTOR 1.5
#define BURST_REFILL_FRACTION 0.125

static double clamp_value(double value, double low, double high)
{
	return MIN(MAX(value, low), high);
}

static double get_max_burst(const struct bm_budget *budget)
{
	return 0.1 * SECOND + budget->fraction * SECOND;
}

void bm_budget_init(struct bm_budget *budget, double fraction, double base_period, double startup_cost)
{
	*budget = (struct bm_budget){
		.fraction = fraction,
		/* Short enough to sample brief activity, but at least 4 base periods, as a control range. */
		.max_period = clamp_value(0.1 * SECOND, 4 * base_period, 32 * base_period),
		.sample_cost = fraction * base_period,
		.overrun = startup_cost,
	};
	budget->burst_capacity = get_max_burst(budget);
}

void bm_budget_add_cost(struct bm_budget *budget, double collector_cost, double target_cost, double cpu_time,
			uint64_t sample_count)
{
	double cost = collector_cost + target_cost, budgeted_cost = budget->fraction * cpu_time;
	double burst_cost = clamp_value(cost - BURST_FACTOR * budget->sample_cost * (double)sample_count, 0,
					MIN(collector_cost, budget->burst_capacity));
	/* The limit keeps cost that accrued while the target was idle from inflating the estimate. */
	double cost_per_sample =
		MIN((cost - burst_cost) / (double)sample_count, budget->fraction * budget->max_period);

	budget->sample_cost +=
		(cost_per_sample - budget->sample_cost) * cpu_time / (cpu_time + SMOOTHING_TIME);
	budget->burst_capacity =
		MIN(budget->burst_capacity - burst_cost + BURST_REFILL_FRACTION * budgeted_cost,
		    get_max_burst(budget));
	budget->overrun =
		clamp_value(budget->overrun + cost - budgeted_cost, -budget->fraction * UNDERRUN_TIME_MAX,
			    budget->fraction * OVERRUN_TIME_MAX);
}

double bm_budget_get_period(const struct bm_budget *budget)
{
	double recovery = MIN(budget->overrun / RECOVERY_TIME, RECOVERY_FRACTION * budget->fraction);

	return MIN(budget->sample_cost / (budget->fraction - recovery), budget->max_period);
}
