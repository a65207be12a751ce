#include "common/profile/context_tree.h"
#include "common/profile/context_trimming.h"
#include "tests/unit/property.h"

enum {
	CONTEXT_COUNT = 2000,
	DEPTH_MAX = 30,
	FRAME_CHOICE_COUNT = 6,
};

/* Context i has one range, which starts at offset i + 1. */
struct generated_context {
	uint64_t frames[DEPTH_MAX];
	size_t depth;
	uint64_t count;
};

static uint64_t add_frame(struct bm_rows *nodes, uint64_t parent, uint64_t frame)
{
	nodes->items[nodes->count++] = (struct bm_row){ .context_node = { parent, .target = frame } };
	return bm_context_get_id(parent, BM_LOCATION_NONE, frame);
}

static void generate_contexts(uint64_t *seed, struct generated_context *contexts, struct bm_rows *tables)
{
	for (size_t i = 0; i < BM_CONTEXT_TABLE_COUNT; i++)
		assert_true(bm_rows_init(&tables[i], (size_t)CONTEXT_COUNT * DEPTH_MAX));
	for (size_t i = 0; i < CONTEXT_COUNT; i++) {
		uint32_t binary = 1 + (uint32_t)random_below(seed, 2);
		uint64_t id = bm_make_location(binary, 0);

		contexts[i].depth = random_below(seed, DEPTH_MAX + 1);
		contexts[i].count = i ? 1 + random_below(seed, 100) : UINT32_MAX;
		for (size_t depth = 0; depth < contexts[i].depth; depth++) {
			contexts[i].frames[depth] =
				bm_make_location(binary, random_below(seed, FRAME_CHOICE_COUNT));
			id = add_frame(tables, id, contexts[i].frames[depth]);
		}
		tables[1].items[tables[1].count++] = (struct bm_row){
			.context_range = { id, bm_make_location(binary, i + 1),
					   bm_make_location(binary, i + 1) },
			.count = contexts[i].count,
		};
	}
	bm_rows_combine(&tables[0], 1);
	bm_rows_combine(&tables[1], 1);
}

/* Asserts that the context of row is a suffix of the generated one, and returns its depth. */
static size_t assert_is_suffix(const struct bm_context_tree *tree, const struct bm_row *row,
			       const struct generated_context *expected)
{
	const struct bm_context_node *node =
		&tree->nodes.items[bm_context_tree_find(tree, row->context_range.context)];
	size_t depth = node->depth;

	assert_int_equal(row->count, expected->count);
	assert_int_equal(bm_location_get_binary(row->context_range.context),
			 bm_location_get_binary(row->context_range.start));
	assert_true(depth || !bm_location_get_offset(row->context_range.context));
	assert_true(depth <= expected->depth);
	for (size_t i = 1; i <= depth; i++, node = &tree->nodes.items[node->parent])
		assert_int_equal(node->target, expected->frames[expected->depth - i]);
	return depth;
}

static void test_trim_keeps_counts_in_suffixes_of_their_contexts(void **)
{
	static struct generated_context contexts[CONTEXT_COUNT];
	uint64_t seed = 1;

	for (size_t limit = 100; limit < 100000; limit *= 3) {
		struct bm_rows tables[BM_CONTEXT_TABLE_COUNT];
		struct bm_context_tree tree;

		generate_contexts(&seed, contexts, tables);

		bool is_within_limit = tables->count <= limit;

		assert_true(bm_contexts_trim(tables, limit, 1));
		assert_true(tables->count <= limit);
		assert_int_equal(tables[1].count, CONTEXT_COUNT);
		assert_true(bm_context_tree_init(&tree, tables));
		bm_vec_each(row, &tables[1]) {
			const struct generated_context *expected =
				&contexts[bm_location_get_offset(row->context_range.start) - 1];
			size_t depth = assert_is_suffix(&tree, row, expected);

			/* The hottest context is whole, and the 12 contexts of one frame always fit. */
			assert_true(depth >= (is_within_limit || expected == contexts
						      ? expected->depth
						      : MIN(expected->depth, 1)));
		}
		bm_context_tree_free(&tree);
		for (size_t i = 0; i < BM_CONTEXT_TABLE_COUNT; i++)
			bm_rows_free(&tables[i]);
	}
}

static void test_tree_bounds_depth_and_accepts_missing_parents(void **)
{
	uint64_t id = bm_make_location(1, 0), frame = bm_make_location(1, 5);
	struct bm_context_tree tree;
	struct bm_rows nodes;

	assert_true(bm_rows_init(&nodes, 100001));
	for (size_t i = 0; i < 100000; i++)
		id = add_frame(&nodes, id, frame);
	id = add_frame(&nodes, bm_make_location(1, 12345), frame);
	bm_rows_combine(&nodes, 1);
	assert_true(bm_context_tree_init(&tree, &nodes));
	for (size_t i = 1; i < tree.nodes.count; i++)
		assert_true(tree.nodes.items[i].parent < i &&
			    tree.nodes.items[i].depth <= BM_CONTEXT_DEPTH_MAX);
	assert_int_equal(tree.nodes.items[bm_context_tree_find(&tree, id)].depth, 1);
	bm_context_tree_free(&tree);
	bm_rows_free(&nodes);
}

/* Stored profiles contain IDs, so these values must never change. */
static void test_id_is_stable_and_independent_of_binary_numbers(void **)
{
	for (uint32_t binary = 1; binary < 4; binary++) {
		uint64_t id = bm_context_get_id(bm_make_location(binary, 0), BM_LOCATION_NONE,
						bm_make_location(binary, 0x1234));

		assert_int_equal(id, bm_make_location(binary, 0xae4b108347f));
		assert_int_equal(bm_context_get_id(id, bm_make_location(binary, 0x99), BM_LOCATION_NONE),
				 bm_make_location(binary, 0x18134e2857c));
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_trim_keeps_counts_in_suffixes_of_their_contexts),
		cmocka_unit_test(test_tree_bounds_depth_and_accepts_missing_parents),
		cmocka_unit_test(test_id_is_stable_and_independent_of_binary_numbers),
	};

	return cmocka_run_group_tests(tests, nullptr, nullptr);
}
