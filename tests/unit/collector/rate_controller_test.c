#include "collector/rate/hardware_period.h"
#include "collector/rate/rate_controller.h"
#include "common/error.h"
#include "common/util.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

/* cmocka.h requires the headers above. */
#include <cmocka.h>

#define MICROSECOND UINT64_C(1000)
#define MILLISECOND UINT64_C(1000000)
#define UPDATE_INTERVAL (100 * MILLISECOND)

/* The simulated CPU time of the collector. Its first reading also seeds the jitter. */
static uint64_t cpu_time;

static uint64_t read_cpu_time(void)
{
	return cpu_time;
}

struct walk_record {
	struct bm_sample_record sample;
	uint32_t tag_size;
	struct bm_sample_tag tag;
	uint64_t last_ip, count;
	struct perf_branch_entry entries[BM_WALK_DEPTH];
};

struct totals {
	uint64_t samples, time, cost, longest_period;
	uint64_t records, repeats;
	struct walk_record last;
};

static int count_record(void *context, const struct perf_event_header *record, struct bm_error *)
{
	struct totals *totals = context;

	memcpy(&totals->last, record, record->size);
	totals->records++;
	totals->repeats += totals->last.tag.flags & BM_TAG_REPEAT;
	return 0;
}

static struct bm_rate_controller *create_walk_controller(double budget, uint64_t startup_cost)
{
	const struct bm_rate_options options = {
		.source = BM_SOURCE_WALK, .budget = budget, .frequency = 1000, .read_cpu_time = read_cpu_time
	};

	cpu_time = startup_cost;

	struct bm_rate_controller *controller = bm_rate_controller_new(&options);

	assert_non_null(controller);
	return controller;
}

static void emit_sample(struct bm_rate_controller *controller, uint32_t pid, uint64_t period,
			const struct bm_walk_path *path, struct totals *totals)
{
	const struct bm_sample_record sample = { .ip = 0x1000, .pid = pid, .tid = pid, .period = period };
	struct bm_error err;

	assert_int_equal(bm_rate_emit_sample(controller, &sample, path, nullptr, count_record, totals, &err),
			 0);
	totals->samples++;
	totals->time += period;
}

/* Simulates a CPU-bound thread for time ns. A sample costs 0.5 to 1.5 times cost, of which half is added to
 * cpu_time and half is passed to bm_rate_add_cost(). */
static struct totals simulate_thread(struct bm_rate_controller *controller, uint64_t time, uint64_t cost)
{
	struct totals totals = {};

	while (totals.time < time) {
		uint64_t period = bm_rate_update_period(controller);

		totals.longest_period = MAX(totals.longest_period, period);
		for (uint64_t elapsed = 0; elapsed < UPDATE_INTERVAL; elapsed += period) {
			uint64_t half_cost = (cost / 2 + bm_hash_u64(cpu_time + 1) % cost) / 2;

			cpu_time += half_cost;
			bm_rate_add_cost(controller, half_cost);
			totals.cost += 2 * half_cost;
			emit_sample(controller, 1, period, nullptr, &totals);
		}
	}
	return totals;
}

static void assert_near(const char *name, double actual, double expected, double tolerance)
{
	if (actual < expected * (1 - tolerance) || actual > expected * (1 + tolerance))
		fail_msg("%s: actual %g, expected %g", name, actual, expected);
}

static double compute_overhead(struct totals totals)
{
	return (double)totals.cost / (double)totals.time;
}

static void test_base_period_follows_budget_and_limits(void **)
{
	static const struct {
		const char *name;
		struct bm_rate_options options;
		double period;
	} cases[] = {
		{ "walks at 1%", { .source = BM_SOURCE_WALK, .budget = 0.01 }, 5e6 },
		{ "walks at 20%", { .source = BM_SOURCE_WALK, .budget = 0.2 }, 25e4 },
		{ "explicit nominal_cost", { .budget = 0.1, .nominal_cost = 300000 }, 3e6 },
		{ "5 kHz, minus jitter", { .budget = 1 }, 2e5 / 0.97 },
		{ "the kernel's limit", { .budget = 1, .max_frequency = 1000 }, 1e6 / 0.97 },
		{ "a fixed frequency", { .frequency = 10000 }, 1e5 },
	};

	for (size_t i = 0; i < BM_COUNT(cases); i++)
		assert_near(cases[i].name, (double)bm_rate_get_base_period(&cases[i].options),
			    cases[i].period, 0.001);
}

static void test_overhead_converges_to_budget(void **)
{
	static const struct {
		const char *name;
		double budget;
		uint64_t cost;
	} cases[] = {
		{ "1%, 70 us per sample", 0.01, 70 * MICROSECOND },
		{ "1%, 400 us per sample", 0.01, 400 * MICROSECOND },
		{ "20%, 150 us per sample", 0.2, 150 * MICROSECOND },
		{ "20%, 1 ms per sample", 0.2, MILLISECOND },
	};

	for (size_t i = 0; i < BM_COUNT(cases); i++) {
		struct bm_rate_controller *controller = create_walk_controller(cases[i].budget, i);

		simulate_thread(controller, 60 * BM_SECOND, cases[i].cost);
		assert_near(cases[i].name,
			    compute_overhead(simulate_thread(controller, 30 * BM_SECOND, cases[i].cost)),
			    cases[i].budget, 0.03);
		bm_rate_controller_free(controller);
	}
}

static void test_record_rate_is_independent_of_sample_cost(void **)
{
	for (uint64_t seed = 0; seed < 10; seed++) {
		struct bm_rate_controller *controller = create_walk_controller(0.2, seed * MILLISECOND);
		struct totals cheap = simulate_thread(controller, 5 * BM_SECOND, 20 * MICROSECOND);
		struct totals expensive = simulate_thread(controller, 5 * BM_SECOND, 500 * MICROSECOND);

		assert_true(cheap.samples > 4 * expensive.samples);
		assert_near("records per time", (double)expensive.records / (double)expensive.time,
			    (double)cheap.records / (double)cheap.time, 0.01);
		assert_int_equal(expensive.records - expensive.repeats, expensive.samples);
		bm_rate_controller_free(controller);
	}
}

static void test_jitter_neither_drops_nor_repeats_samples(void **)
{
	static const double budgets[] = { 0, 0.05 }; /* Both give a base period of 1 ms. */

	for (size_t i = 0; i < BM_COUNT(budgets); i++) {
		struct bm_rate_controller *controller = create_walk_controller(budgets[i], 0);
		struct totals totals = simulate_thread(controller, 20 * BM_SECOND, 10 * MICROSECOND);

		assert_int_equal(totals.records, totals.samples);
		assert_int_equal(totals.repeats, 0);
		assert_in_range(totals.longest_period, 1020 * MICROSECOND, 1030 * MICROSECOND);
		assert_near("mean period", (double)totals.time / (double)totals.samples, 1e6, 0.005);
		bm_rate_controller_free(controller);
	}
}

static void test_startup_cost_and_burst_are_recovered_within_one_minute(void **)
{
	static const uint64_t sample_costs[] = { 50 * MICROSECOND, 400 * MICROSECOND };
	const uint64_t startup_cost = 150 * MILLISECOND, burst_cost = 50 * MILLISECOND;

	for (size_t i = 0; i < BM_COUNT(sample_costs); i++) {
		struct bm_rate_controller *controller = create_walk_controller(0.01, startup_cost);

		simulate_thread(controller, UPDATE_INTERVAL, sample_costs[i]);
		cpu_time += burst_cost;

		struct totals totals = simulate_thread(controller, 60 * BM_SECOND, sample_costs[i]);

		/* At half the budget the period is 200 sample costs. The burst must not lengthen it much
		 * further. */
		assert_in_range(totals.longest_period, 0, 350 * sample_costs[i]);
		totals.cost += startup_cost + burst_cost;
		assert_near("total overhead", compute_overhead(totals), 0.01, 0.03);
		bm_rate_controller_free(controller);
	}
}

static void test_target_cost_above_nominal_cost_is_not_a_burst(void **)
{
	const uint64_t walk_cost = 400 * MICROSECOND;
	struct bm_rate_controller *controller = create_walk_controller(0.01, 0);
	struct totals totals = {};

	while (totals.time < 5 * BM_SECOND) {
		bm_rate_add_cost(controller, walk_cost);
		totals.cost += walk_cost;
		emit_sample(controller, 1, bm_rate_update_period(controller), nullptr, &totals);
	}
	assert_near("overhead", compute_overhead(totals), 0.01, 0.15);
	bm_rate_controller_free(controller);
}

static void test_period_stays_bounded_after_idle_time(void **)
{
	struct bm_rate_controller *controller = create_walk_controller(0.01, 0);

	for (int second = 0; second < 3600; second++, cpu_time += MILLISECOND)
		assert_true(bm_rate_update_period(controller) < 6 * MILLISECOND);
	assert_true(simulate_thread(controller, 3 * BM_SECOND, 50 * MICROSECOND).longest_period <
		    104 * MILLISECOND);
	assert_true(bm_rate_update_period(controller) < 12 * MILLISECOND);
	assert_true(simulate_thread(controller, 60 * BM_SECOND, 10 * MILLISECOND).longest_period <
		    104 * MILLISECOND);
	bm_rate_controller_free(controller);
}

static void test_alternating_threads_get_equal_record_counts(void **)
{
	struct bm_rate_controller *controller = create_walk_controller(0, 0);
	struct totals threads[2] = {};

	for (uint32_t i = 0; i < 200; i++)
		emit_sample(controller, 1 + i % 2, 1500 * MICROSECOND, nullptr, &threads[i % 2]);
	assert_int_equal(threads[0].records, 150);
	assert_int_equal(threads[1].records, 150);
	bm_rate_controller_free(controller);
}

static void test_truncated_walks_add_bounded_carry_over_to_own_process(void **)
{
	static const struct {
		const char *name;
		uint16_t end, count;
		unsigned walks, repeats;
	} cases[] = {
		{ "no branches", BM_END_UNTRANSLATED, 0, 20, 20 },
		{ "half the mean", BM_END_UNTRANSLATED, 50, 20, 10 },
		{ "above the mean", BM_END_UNTRANSLATED, 120, 20, 0 },
		{ "other end reason", BM_END_SYSTEM_CALL, 0, 20, 0 },
		{ "carry-over limit", BM_END_UNTRANSLATED, 0, 5000, 250 },
	};
	static const struct bm_walk_path complete = { .end = BM_END_TIME_LIMIT, .count = 100 };

	for (size_t i = 0; i < BM_COUNT(cases); i++) {
		const struct bm_walk_path truncated = { .end = cases[i].end, .count = cases[i].count };
		struct bm_rate_controller *controller = create_walk_controller(0, 0);
		struct totals truncated_process = {}, other_process = {};

		emit_sample(controller, 2, MILLISECOND, &complete, &other_process);
		for (unsigned k = 0; k < cases[i].walks; k++)
			emit_sample(controller, 1, MILLISECOND, &truncated, &truncated_process);
		for (unsigned k = 0; k < 1000; k++) {
			emit_sample(controller, 2, MILLISECOND, &complete, &other_process);
			emit_sample(controller, 1, MILLISECOND, &complete, &truncated_process);
		}
		if (truncated_process.repeats != cases[i].repeats || other_process.repeats)
			fail_msg("%s: %zu repeats in the truncated process, %zu in the other", cases[i].name,
				 (size_t)truncated_process.repeats, (size_t)other_process.repeats);
		bm_rate_controller_free(controller);
	}
}

static void test_walk_is_emitted_as_branch_stack(void **)
{
	static const struct bm_walk_path path = {
		.end = BM_END_JIT, .count = 2, .last_ip = 6, .branches = { { 1, 2 }, { 3, 4 } }
	};
	struct bm_rate_controller *controller = create_walk_controller(0, 0);
	struct totals totals = {};
	const struct walk_record *last = &totals.last;

	emit_sample(controller, 1, 3 * MILLISECOND, &path, &totals);
	assert_true(totals.records == 3 && totals.repeats == 2);
	assert_int_equal(last->sample.header.type, PERF_RECORD_SAMPLE);
	assert_int_equal(last->sample.header.size, offsetof(struct walk_record, entries[2]));
	assert_true(last->sample.ip == 0x1000 && last->sample.period == MILLISECOND);
	assert_true(last->tag_size == 12 && last->tag.end == BM_END_JIT && last->count == 2);
	assert_int_equal(last->last_ip, 6);
	assert_true(last->entries[0].from == 3 && last->entries[0].to == 4 && last->entries[1].from == 1);
	assert_true(last->entries[0].predicted && !last->entries[0].mispred);
	bm_rate_controller_free(controller);
}

static struct bm_rate_controller *create_hardware_controller(void)
{
	cpu_time = 0;
	return bm_rate_controller_new(&(struct bm_rate_options){
		.source = BM_SOURCE_HARDWARE, .budget = 0.01, .read_cpu_time = read_cpu_time });
}

/* The last record that a sink has received, and the number of records. */
struct captured_records {
	uint64_t count;
	uint64_t words[512];
};

static int capture_record(void *context, const struct perf_event_header *record, struct bm_error *)
{
	struct captured_records *captured = context;

	captured->count++;
	memcpy(captured->words, record, record->size);
	return 0;
}

static void test_call_chain_precedes_tag_of_repeated_walk(void **)
{
	static const struct bm_walk_path path = {
		.end = BM_END_JIT, .count = 2, .last_ip = 6, .branches = { { 1, 2 }, { 3, 4 } }
	};
	const struct bm_sample_record sample = { .ip = 0x1000, .period = 2 * MILLISECOND };
	/* After the fixed fields: the chain, the raw data, and the branches with their flags. */
	const uint64_t expected[] = { 3,
				      PERF_CONTEXT_USER,
				      4,
				      9,
				      12 | (uint64_t)(BM_END_JIT | BM_TAG_REPEAT << 8) << 32,
				      6,
				      2,
				      3,
				      4,
				      PERF_BR_CALL << 20 | 2,
				      1,
				      2,
				      PERF_BR_RET << 20 | 2 };
	struct bm_sample_chain chain = { 0, { 4, 9 }, { PERF_BR_RET, PERF_BR_CALL } };
	struct bm_rate_controller *controller = create_walk_controller(0, 0);
	struct captured_records captured = {};
	const uint64_t *fields = captured.words + sizeof(sample) / sizeof(uint64_t);

	/* A recording does not start with an empty chain. */
	assert_int_equal(
		bm_rate_emit_sample(controller, &sample, &path, &chain, capture_record, &captured, nullptr),
		0);
	assert_int_equal(captured.count, 0);
	chain.count = 2;
	assert_int_equal(
		bm_rate_emit_sample(controller, &sample, &path, &chain, capture_record, &captured, nullptr),
		0);
	assert_int_equal(bm_record_load_header(captured.words).size, sizeof(sample) + sizeof(expected));
	assert_memory_equal(fields, expected, sizeof(expected));
	chain.count = 0;
	assert_int_equal(
		bm_rate_emit_sample(controller, &sample, &path, &chain, capture_record, &captured, nullptr),
		0);
	assert_int_equal(fields[0], 0);
	assert_memory_equal(fields + 1, expected + 4, sizeof(expected) - 4 * sizeof(uint64_t));
	bm_rate_controller_free(controller);
}

static void test_hardware_cost_meets_budget_and_counts_follow_branches(void **)
{
	static const double scales[] = { 0.2, 0.5, 1, 1.5 }; /* CPU time for each nominal nanosecond */
	const uint64_t sample_cost = 20000;

	for (size_t i = 0; i < BM_COUNT(scales); i++) {
		struct bm_rate_controller *controller = create_hardware_controller();
		struct bm_branch_sample sample = { .sample.tid = 7 };
		struct captured_records captured = {};
		uint64_t branch_count = 0;

		while (sample.sample.period < 60 * BM_SECOND) {
			uint64_t period = bm_rate_update_period(controller),
				 branches = bm_period_to_branch_count(period);

			for (int k = 0; k < 100; k++) {
				sample.sample.period += (uint64_t)((double)period * scales[i]);
				branch_count += branches;
				cpu_time += sample_cost;
				assert_int_equal(bm_rate_emit_hardware_sample(controller, &sample, nullptr,
									      period, capture_record,
									      &captured, nullptr),
						 0);
			}
		}

		uint64_t record_period =
			captured.words[offsetof(struct bm_sample_record, period) / sizeof(uint64_t)];

		assert_int_equal(record_period, 400009);
		assert_in_range(captured.count * record_period, branch_count / 1000 * 999,
				branch_count / 1000 * 1001);
		assert_in_range(cpu_time, sample.sample.period / 110, sample.sample.period / 97);
		bm_rate_controller_free(controller);
	}
}

static void test_hardware_record_has_no_kernel_address(void **)
{
	const uint64_t kernel = UINT64_C(0xffffffff81000000);
	const struct bm_branch_sample sample = {
		{ .ip = kernel, .tid = 7 },
		4,
		{ { .from = 0x10, .to = 0x20 },
		  { .from = kernel, .to = 0x30 },
		  { .from = 0x40, .to = kernel },
		  { .from = 0x50, .to = 0x60 } },
	};
	/* After the fixed fields and the tag: the count, and the entries. */
	const uint64_t expected_stack[] = { 2, 0x10, 0x20, 0, 0x50, 0x60, 0 };
	struct bm_rate_controller *controller = create_hardware_controller();
	struct captured_records captured = {};

	assert_int_equal(bm_rate_emit_hardware_sample(controller, &sample, nullptr,
						      bm_rate_update_period(controller), capture_record,
						      &captured, nullptr),
			 0);
	assert_memory_equal(captured.words + 7, expected_stack, sizeof(expected_stack));
	for (size_t i = 0; i < BM_COUNT(captured.words); i++)
		assert_int_not_equal(captured.words[i], kernel);
	bm_rate_controller_free(controller);
}

static void test_hardware_base_period_limits_rate_of_many_cpus(void **)
{
	const struct bm_rate_options options = { .source = BM_SOURCE_HARDWARE,
						 .budget = 0.2,
						 .max_hardware_frequency = 250 };

	assert_in_range(BM_SECOND / bm_rate_get_base_period(&options), 240, 250);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_base_period_follows_budget_and_limits),
		cmocka_unit_test(test_overhead_converges_to_budget),
		cmocka_unit_test(test_record_rate_is_independent_of_sample_cost),
		cmocka_unit_test(test_jitter_neither_drops_nor_repeats_samples),
		cmocka_unit_test(test_startup_cost_and_burst_are_recovered_within_one_minute),
		cmocka_unit_test(test_target_cost_above_nominal_cost_is_not_a_burst),
		cmocka_unit_test(test_period_stays_bounded_after_idle_time),
		cmocka_unit_test(test_alternating_threads_get_equal_record_counts),
		cmocka_unit_test(test_truncated_walks_add_bounded_carry_over_to_own_process),
		cmocka_unit_test(test_walk_is_emitted_as_branch_stack),
		cmocka_unit_test(test_call_chain_precedes_tag_of_repeated_walk),
		cmocka_unit_test(test_hardware_cost_meets_budget_and_counts_follow_branches),
		cmocka_unit_test(test_hardware_record_has_no_kernel_address),
		cmocka_unit_test(test_hardware_base_period_limits_rate_of_many_cpus),
	};

	return cmocka_run_group_tests(tests, nullptr, nullptr);
}
