/* sampling_timers.h: runs the kernel's sampling timers at the rate controller's period.
 *
 * Setting a period restarts a timer, and the time since its last tick is never sampled. At a random time that
 * would lose half a period, so long periods would lose more than short ones. Tick times are predictable, so
 * the period is set just after a tick. Counter overflows are not, so a hardware period is set only when it
 * differs substantially from the requested one. Times are CLOCK_MONOTONIC nanoseconds. */
#pragma once
#include "collector/sampling/bpf_sampler.h"
#include "collector/sampling/perf_events.h"

struct bm_timers {
	/* The caller initializes these members and zeroes the others. */
	const struct bm_perf_events *events;
	struct bm_rate_controller *controller;
	struct bm_sampler *sampler;
	uint64_t clock_offset; /* the samples' clock minus CLOCK_MONOTONIC */

	uint64_t interrupt_cost;
	/* Newest first. A sample can be read up to two period changes after it was generated. */
	struct bm_timer_setting {
		uint64_t period, time;
	} settings[4];
	uint64_t setting_cost; /* CPU time of the last period change, on all CPUs */
	uint64_t sampled_time; /* the target's CPU time since the last period change */
};

/* Enables the events and sets their period. With a budget, first measures the cost of an interrupt, which
 * takes 2 ms. Returns 0 or -errno. */
[[nodiscard]] int bm_timers_start(struct bm_timers *timers, struct bm_error *err);
/* Charges the rate controller for a recent sample: one interrupt plus extra_cost nanoseconds. Returns the
 * period in effect at sample->time, because the kernel always reports a timer's initial period. */
uint64_t bm_timers_charge_sample(struct bm_timers *timers, const struct bm_sample_record *sample,
				 uint64_t extra_cost);
/* Returns the best time in (now, latest] to call bm_timers_adjust_period(). */
uint64_t bm_timers_get_wakeup_time(const struct bm_timers *timers, uint64_t now, uint64_t latest);
/* Sets a new period if one is required and little unsampled time would be lost. Returns 0 or -errno. */
[[nodiscard]] int bm_timers_adjust_period(struct bm_timers *timers, struct bm_error *err);
