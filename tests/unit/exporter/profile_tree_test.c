#include "exporter/llvm/context_nodes.h"
#include "tests/unit/property.h"

constexpr uint32_t NAME_COUNT = 4;
constexpr uint64_t LOCATION = 7;

/* Returns the node at the end of the calls to the names in path, which are digits. */
static uint32_t add_path(struct bm_profile_tree *tree, const char *path)
{
	uint32_t node = BM_TREE_ROOT;

	for (; *path; path++)
		node = bm_context_nodes_add_callee(tree, (struct bm_tree_call){ node, LOCATION },
						   (uint32_t)(*path - '0'));
	return node;
}

static void test_repeated_callers_are_collapsed(void **)
{
	struct bm_llvm_code_map map = {};
	struct bm_profile_tree tree;

	assert_true(bm_tree_init(&tree, &map));
	assert_int_equal(add_path(&tree, "011113"), add_path(&tree, "013"));
	assert_int_equal(add_path(&tree, "01212123"), add_path(&tree, "0123"));
	assert_int_equal(add_path(&tree, "0111"), add_path(&tree, "011"));
	assert_int_not_equal(add_path(&tree, "011"), add_path(&tree, "01"));
	assert_int_not_equal(add_path(&tree, "01213"), add_path(&tree, "013"));
	bm_tree_free(&tree);
}

/* Adds the counts of the descendants of node to sums, by name. */
static void sum_counts(const struct bm_profile_tree *tree, uint32_t node, uint64_t sums[NAME_COUNT])
{
	bm_tree_each_child(index, tree, node) {
		const struct bm_tree_node *child = &tree->nodes.items[index];

		assert_int_equal(bm_tree_find_child(tree, node, child->call_location, child->name), index);
		sums[child->name] += bm_tree_get_count(tree, index, LOCATION, BM_RECORD_COUNT);
		sum_counts(tree, index, sums);
	}
}

static void test_promotion_conserves_counts(void **)
{
	for (uint64_t round = 0; round < 200; round++) {
		uint64_t seed = round, expected[NAME_COUNT] = {}, actual[NAME_COUNT] = {};
		struct bm_llvm_code_map map = {};
		struct bm_profile_tree tree;

		assert_true(bm_tree_init(&tree, &map));
		for (uint64_t count = 1; count < 100; count++) {
			uint32_t caller = (uint32_t)random_below(&seed, tree.nodes.count),
				 name = (uint32_t)random_below(&seed, NAME_COUNT);
			uint32_t node = bm_context_nodes_add_callee(
				&tree, (struct bm_tree_call){ caller, random_below(&seed, 2) }, name);

			bm_tree_add_count(&tree, node, LOCATION, BM_RECORD_COUNT, count);
			expected[name] += count;
		}
		for (int i = 0; i < 30; i++) {
			uint32_t node = (uint32_t)random_below(&seed, tree.nodes.count);

			if (tree.nodes.items[node].parent != BM_LLVM_NONE)
				bm_tree_promote(&tree, node);
		}
		sum_counts(&tree, BM_TREE_ROOT, actual);
		assert_false(tree.has_failed);
		assert_memory_equal(actual, expected, sizeof(expected));
		bm_tree_free(&tree);
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = { cmocka_unit_test(test_repeated_callers_are_collapsed),
					    cmocka_unit_test(test_promotion_conserves_counts) };

	return cmocka_run_group_tests(tests, nullptr, nullptr);
}
