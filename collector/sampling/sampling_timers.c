#include "collector/sampling/sampling_timers.h"

#include "collector/rate/hardware_period.h"
#include "common/util.h"

#include <unistd.h>

constexpr uint64_t CHANGE_INTERVAL_MIN = BM_SECOND / 20;
/* The fraction of the budget available for period changes, which interrupt every CPU. */
constexpr double SETTING_BUDGET_FRACTION = 0.02;

/* A timer restart loses at most 1 / LOSS_DIVISOR of the time since the last period change. */
constexpr uint64_t LOSS_DIVISOR = 256;
/* An idle target counts as using 1 / IDLE_DIVISOR of a CPU, so that the period is still jittered. */
constexpr uint64_t IDLE_DIVISOR = 16;
/* Setting a counter loses half a period on average. */
constexpr uint64_t COUNTER_PERIODS_MIN = LOSS_DIVISOR / 2;
constexpr size_t TRIAL_COUNT = 15;
constexpr uint64_t TRIAL_TIME = 125000;
constexpr uint64_t DEFAULT_INTERRUPT_COST = 10000;

/* Returns the longest gap between two consecutive clock readings during TRIAL_TIME. */
static uint64_t measure_longest_gap(void)
{
	uint64_t start = bm_read_clock(CLOCK_MONOTONIC), longest = 0;

	for (uint64_t last = start, now; last - start < TRIAL_TIME; last = now) {
		now = bm_read_clock(CLOCK_MONOTONIC);
		longest = MAX(longest, now - last);
	}
	return longest;
}

static int compare_times(const void *a, const void *b)
{
	return bm_compare_u64(*(const uint64_t *)a, *(const uint64_t *)b);
}

/* Returns the cost of a timer interrupt. Each trial spans one tick; the median excludes preemptions. */
static uint64_t measure_interrupt_cost(void)
{
	struct perf_event_attr attr = bm_attr_make_sampling(BM_SOURCE_IP);
	uint64_t gaps[TRIAL_COUNT];

	attr.disabled = 0;
	attr.sample_period = TRIAL_TIME;

	int fd = bm_perf_event_open(&attr, 0, -1);

	if (fd < 0)
		return DEFAULT_INTERRUPT_COST;
	for (size_t i = 0; i < TRIAL_COUNT; i++)
		gaps[i] = measure_longest_gap();
	close(fd);
	qsort(gaps, TRIAL_COUNT, sizeof(gaps[0]), compare_times);
	return gaps[TRIAL_COUNT / 2];
}

static bool has_counters(const struct bm_timers *timers)
{
	return timers->events->source == BM_SOURCE_HARDWARE;
}

static int set_period(struct bm_timers *timers, uint64_t period, struct bm_error *err)
{
	uint64_t kernel_period = has_counters(timers) ? bm_period_to_branch_count(period) : period;
	uint64_t start_time = bm_read_clock(CLOCK_THREAD_CPUTIME_ID);

	memmove(timers->settings + 1, timers->settings,
		sizeof(timers->settings) - sizeof(timers->settings[0]));
	timers->settings->period = period;
	timers->settings->time = bm_read_clock(CLOCK_MONOTONIC);
	timers->sampled_time = 0;
	bm_sampler_set_period(timers->sampler, period);

	int rc = bm_perf_events_control(timers->events, PERF_EVENT_IOC_PERIOD, (unsigned long)&kernel_period,
					err);

	/* This thread spins while another CPU handles the ioctl, so that CPU spends about the same time. */
	uint64_t cpu_time = bm_read_clock(CLOCK_THREAD_CPUTIME_ID) - start_time;

	bm_rate_add_cost(timers->controller, cpu_time);
	timers->setting_cost = 2 * cpu_time;
	return rc;
}

int bm_timers_start(struct bm_timers *timers, struct bm_error *err)
{
	/* A counter interrupt also reads the branch records, so it costs at least as much as a timer
	 * interrupt. */
	if (timers->events->rate_options.budget > 0)
		timers->interrupt_cost =
			MAX(measure_interrupt_cost(), has_counters(timers) ? DEFAULT_INTERRUPT_COST : 0);

	int rc = bm_perf_events_control(timers->events, PERF_EVENT_IOC_ENABLE, 0, err);

	return rc ?: set_period(timers, bm_rate_update_period(timers->controller), err);
}

uint64_t bm_timers_charge_sample(struct bm_timers *timers, const struct bm_sample_record *sample,
				 uint64_t extra_cost)
{
	const struct bm_timer_setting *setting = timers->settings;
	const struct bm_timer_setting *oldest = setting + BM_COUNT(timers->settings) - 1;

	while (setting < oldest && setting[1].period && sample->time - timers->clock_offset < setting->time)
		setting++;
	timers->sampled_time += setting->period;
	bm_rate_add_cost(timers->controller, timers->interrupt_cost + extra_cost);
	return setting->period;
}

uint64_t bm_timers_get_wakeup_time(const struct bm_timers *timers, uint64_t now, uint64_t latest)
{
	if (!timers->settings->period || has_counters(timers))
		return latest;

	/* Just after this time modulo the period, the timers of all CPUs have ticked. */
	uint64_t first_tick = timers->settings->time + timers->setting_cost / 2;
	uint64_t tick =
		latest > first_tick ? latest - (latest - first_tick) % timers->settings->period : latest;

	return tick > now ? tick : latest;
}

static bool should_change_period(const struct bm_timers *timers, uint64_t elapsed)
{
	uint64_t target_time = MAX(timers->sampled_time, elapsed / IDLE_DIVISOR);
	/* At a fixed frequency only the jitter changes, so period changes are limited as under a 1%
	 * budget. */
	double budget = timers->events->rate_options.budget ?: 0.01;

	return elapsed >= CHANGE_INTERVAL_MIN &&
	       elapsed % timers->settings->period <= elapsed / LOSS_DIVISOR &&
	       (double)timers->setting_cost <= SETTING_BUDGET_FRACTION * budget * (double)target_time;
}

/* A new period has a margin of 1/8, so that it stays within the budget without another change soon. */
static int adjust_counters(struct bm_timers *timers, uint64_t elapsed, struct bm_error *err)
{
	uint64_t current = timers->settings->period, required = bm_rate_update_period(timers->controller);
	bool is_throttled = current < bm_rate_get_min_period(timers->controller);

	if (!is_throttled && elapsed < COUNTER_PERIODS_MIN * current)
		return 0;
	if (required <= current && 2 * current < 3 * required)
		return 0;
	return set_period(timers, required + required / 8, err);
}

int bm_timers_adjust_period(struct bm_timers *timers, struct bm_error *err)
{
	uint64_t elapsed = bm_read_clock(CLOCK_MONOTONIC) - timers->settings->time;

	if (!timers->settings->period)
		return 0;
	if (has_counters(timers))
		return adjust_counters(timers, elapsed, err);
	if (timers->settings->period < bm_rate_get_min_period(timers->controller) ||
	    should_change_period(timers, elapsed))
		return set_period(timers, bm_rate_update_period(timers->controller), err);
	return 0;
}
