#include "exporter/llvm/call_order.h"
#include "exporter/profile/counting.h"
#include "tests/unit/property.h"

constexpr size_t FUNCTION_COUNT = 12;

static void test_cycle_is_ordered_by_its_heaviest_edges(void **)
{
	struct bm_row items[] = { { .edge = { 0, 1, 0 }, .count = 5 },
				  { .edge = { 1, 2, 0 }, .count = 1 },
				  { .edge = { 2, 0, 0 }, .count = 9 } };
	uint32_t order[3];

	assert_true(bm_call_order_compute(&(struct bm_rows){ items, BM_COUNT(items), 0 }, BM_COUNT(order),
					  order));
	assert_memory_equal(order, ((uint32_t[]){ 2, 0, 1 }), sizeof(order));
}

static void test_caller_precedes_callee_outside_cycles(void **)
{
	for (uint64_t round = 0; round < 500; round++) {
		uint64_t seed = round, edge_count = random_below(&seed, 3 * FUNCTION_COUNT);
		uint32_t order[FUNCTION_COUNT], reachable[FUNCTION_COUNT] = {}, seen = 0;
		struct bm_rows edges;

		assert_true(bm_rows_init(&edges, edge_count));
		while (edges.count < edge_count) {
			uint64_t caller = random_below(&seed, FUNCTION_COUNT),
				 callee = random_below(&seed, FUNCTION_COUNT);

			reachable[caller] |= 1u << callee;
			bm_append_row(&edges, .edge = { caller, callee, 0 }, .count = random_below(&seed, 5));
		}
		bm_rows_combine(&edges, 1);
		for (size_t via = 0; via < FUNCTION_COUNT; via++)
			for (size_t caller = 0; caller < FUNCTION_COUNT; caller++)
				reachable[caller] |= reachable[caller] >> via & 1 ? reachable[via] : 0;
		assert_true(bm_call_order_compute(&edges, FUNCTION_COUNT, order));
		for (size_t later = 0; later < FUNCTION_COUNT; later++) {
			seen |= 1u << order[later];
			for (size_t earlier = 0; earlier < later; earlier++)
				if (reachable[order[later]] >> order[earlier] & 1)
					assert_true(reachable[order[earlier]] >> order[later] & 1);
		}
		assert_int_equal(seen, (1u << FUNCTION_COUNT) - 1);
		bm_rows_free(&edges);
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = { cmocka_unit_test(test_cycle_is_ordered_by_its_heaviest_edges),
					    cmocka_unit_test(test_caller_precedes_callee_outside_cycles) };

	return cmocka_run_group_tests(tests, nullptr, nullptr);
}
