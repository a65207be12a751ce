#include "exporter/mapping/similarity/candidate_queue.h"
#include "exporter/mapping/similarity/insn_features.h"
#include "exporter/mapping/similarity/tokens.h"
#include "tests/unit/property.h"

static int compare_candidates(const void *left, const void *right)
{
	const struct bm_candidate *a = left, *b = right;

	return (a->score < b->score) - (a->score > b->score)
		       ?: bm_compare_u64(a->indexes[BM_PROFILED], b->indexes[BM_PROFILED])
		       ?: bm_compare_u64(a->indexes[BM_TARGET], b->indexes[BM_TARGET]);
}

static void test_queue_pops_like_a_sorted_array(void **)
{
	bm_candidate_queue queue = {}, model = {};
	uint64_t seed = 1;

	for (int iteration = 0; iteration < 4000; iteration++) {
		struct bm_candidate candidate = { .score = (float)random_below(&seed, 8) };

		for (enum bm_side side = 0; side < BM_SIDE_COUNT; side++)
			candidate.indexes[side] = (uint32_t)random_below(&seed, 4);
		/* The queue alternately grows and drains. */
		if (random_below(&seed, 10) < (iteration / 200 % 2 ? 1 : 7)) {
			assert_true(bm_candidates_push(&queue, candidate) && bm_vec_push(&model, candidate));
			continue;
		}
		bm_vec_sort(&model, compare_candidates);

		float min_score = candidate.score / 2;
		bool has_candidate = model.count && model.items->score >= min_score;

		assert_int_equal(bm_candidates_pop(&queue, min_score, &candidate), has_candidate);
		if (has_candidate) {
			assert_int_equal(compare_candidates(&candidate, model.items), 0);
			*model.items = model.items[--model.count];
		}
		assert_int_equal(queue.count, model.count);
	}
	bm_vec_free(&queue);
	bm_vec_free(&model);
}

/* Appends a token for each bit of members, several times and in random order, and returns the set. */
static struct bm_token_set add_token_set(bm_tokens *tokens, uint64_t members, uint64_t *seed)
{
	size_t first = tokens->count;

	for (uint64_t missing = members; missing;) {
		uint64_t bit = random_below(seed, 64);

		if (members >> bit & 1)
			assert_true(bm_vec_push(
				tokens, bm_make_token(bit % 2 ? BM_TOKEN_SHAPE : BM_TOKEN_CALLEE, bit)));
		missing &= ~(UINT64_C(1) << bit);
	}
	return bm_tokens_close_set(tokens, first);
}

static void test_token_sets_behave_like_bit_sets(void **)
{
	bm_tokens tokens = {};
	uint64_t seed = 1;

	for (int iteration = 0; iteration < 1000; iteration++) {
		uint64_t left = random_magnitude(&seed);
		uint64_t right = iteration % 4 ? random_magnitude(&seed) : left;
		struct bm_token_set a = add_token_set(&tokens, left, &seed);
		struct bm_token_set b = add_token_set(&tokens, right, &seed);
		struct bm_token_set shared = add_token_set(&tokens, left & right, &seed);
		float similarity = bm_tokens_compare(&tokens, a, &tokens, b);

		assert_int_equal(a.count, __builtin_popcountll(left));
		for (uint32_t i = 1; i < a.count; i++)
			assert_true(tokens.items[a.first + i - 1] < tokens.items[a.first + i]);
		assert_true(similarity == bm_tokens_compare(&tokens, b, &tokens, a));
		assert_true(similarity >= 0 && similarity <= 1);
		assert_int_equal(similarity == 0, !(left & right));
		assert_int_equal(similarity == 1, left && left == right);
		assert_true(bm_tokens_compare(&tokens, a, &tokens, shared) >= similarity);
		tokens.count = 0;
	}
	bm_vec_free(&tokens);
}

constexpr size_t INSN_SIZE_MAX = 15;
constexpr uint64_t CODE_ADDRESS = 0x401000;

/* Returns the features of the last instruction in the size bytes at code, from a reader without history. */
static struct bm_insn_features read_features(uint16_t machine, const void *code, size_t size)
{
	static struct bm_feature_reader reader;
	const struct bm_elf file = { .header.e_machine = machine };
	struct bm_insn_features features = {};
	struct bm_decoder decoder;
	struct bm_insn insn;

	assert_true(bm_decoder_init(&decoder, &file));
	reader = (struct bm_feature_reader){ .decoder = &decoder, .file = &file };
	for (size_t offset = 0; offset < size; offset += insn.size) {
		const uint8_t *bytes = (const uint8_t *)code + offset;

		assert_true(bm_insn_decode(&decoder, bytes, size - offset, CODE_ADDRESS + offset, &insn));
		features = bm_insn_read_features(&reader, &insn, bytes, CODE_ADDRESS + offset);
	}
	reader = (struct bm_feature_reader){};
	return features;
}

enum {
	SAME_ENCODING = 1,
	SAME_SHAPE = 2,
	SAME_CONSTANT = 4,
	INVERSE_CONDITION = 8,
};

static void test_features_ignore_addresses_and_registers(void **)
{
	static const struct {
		const char *name;
		uint16_t machine;
		size_t size;
		char codes[2][INSN_SIZE_MAX];
		int expected_relations;
	} cases[] = {
		{ "call targets",
		  EM_X86_64,
		  5,
		  { "\xe8\1\0\0\0", "\xe8\0\2\0\0" },
		  SAME_ENCODING | SAME_SHAPE | SAME_CONSTANT },
		{ "rip-relative loads",
		  EM_X86_64,
		  6,
		  { "\x8b\5\1\0\0\0", "\x8b\5\0\2\0\0" },
		  SAME_ENCODING | SAME_SHAPE | SAME_CONSTANT },
		{ "add $5 to ecx or edx",
		  EM_X86_64,
		  3,
		  { "\x83\xc1\5", "\x83\xc2\5" },
		  SAME_SHAPE | SAME_CONSTANT },
		{ "add $5 or $6", EM_X86_64, 3, { "\x83\xc1\5", "\x83\xc1\6" }, SAME_SHAPE },
		{ "add or xor $5", EM_X86_64, 3, { "\x83\xc1\5", "\x83\xf1\5" }, SAME_CONSTANT },
		{ "je or jne",
		  EM_X86_64,
		  2,
		  { "\x74\5", "\x75\7" },
		  SAME_SHAPE | SAME_CONSTANT | INVERSE_CONDITION },
		{ "bl targets",
		  EM_AARCH64,
		  4,
		  { "\1\0\0\x94", "\0\2\0\x94" },
		  SAME_ENCODING | SAME_SHAPE | SAME_CONSTANT },
		{ "page offsets after adrp",
		  EM_AARCH64,
		  8,
		  { "\0\0\0\xb0\1\4\x40\xf9", "\0\0\0\xd0\1\x08\x40\xf9" },
		  SAME_ENCODING | SAME_SHAPE | SAME_CONSTANT },
		{ "add #5 to x1 or x2",
		  EM_AARCH64,
		  4,
		  { "\x21\x14\0\x91", "\x42\x14\0\x91" },
		  SAME_SHAPE | SAME_CONSTANT },
		{ "add #5 or #6", EM_AARCH64, 4, { "\x21\x14\0\x91", "\x21\x18\0\x91" }, SAME_SHAPE },
		{ "b.eq or cbnz",
		  EM_AARCH64,
		  4,
		  { "\x40\0\0\x54", "\x60\0\0\xb5" },
		  SAME_SHAPE | SAME_CONSTANT | INVERSE_CONDITION },
	};

	for (size_t i = 0; i < BM_COUNT(cases); i++) {
		struct bm_insn_features a = read_features(cases[i].machine, cases[i].codes[0], cases[i].size);
		struct bm_insn_features b = read_features(cases[i].machine, cases[i].codes[1], cases[i].size);
		int relations = (a.encoding == b.encoding ? SAME_ENCODING : 0) |
				(a.shape == b.shape ? SAME_SHAPE : 0) |
				(a.constant == b.constant ? SAME_CONSTANT : 0) |
				((a.condition ^ b.condition) == 1 ? INVERSE_CONDITION : 0);

		if (relations != cases[i].expected_relations)
			fail_msg("%s: relations are %#x", cases[i].name, relations);
	}
}

/* Each thread's cache has its own history, so a dependence on it would make the output depend on -j. */
static void test_x86_features_do_not_depend_on_earlier_instructions(void **)
{
	static struct bm_feature_reader cached, uncached;
	static const struct bm_elf file = { .header.e_machine = EM_X86_64 };
	static struct bm_decoder decoder;
	uint8_t code[INSN_SIZE_MAX] = {};
	uint64_t seed = 1;

	assert_true(bm_decoder_init(&decoder, &file));
	cached = (struct bm_feature_reader){ .decoder = &decoder, .file = &file };
	for (int iteration = 0; iteration < 10000; iteration++) {
		struct bm_insn insn;

		for (size_t i = random_below(&seed, 4); i < sizeof(code); i++)
			code[i] = (uint8_t)random_word(&seed);
		if (!bm_insn_decode(&decoder, code, sizeof(code), CODE_ADDRESS, &insn))
			continue;
		uncached = (struct bm_feature_reader){ .decoder = &decoder, .file = &file };

		struct bm_insn_features a = bm_insn_read_features(&cached, &insn, code, CODE_ADDRESS);
		struct bm_insn_features b = bm_insn_read_features(&uncached, &insn, code, CODE_ADDRESS);

		if (a.encoding != b.encoding || a.shape != b.shape || a.condition != b.condition ||
		    a.constant != b.constant || a.displacement != b.displacement)
			fail_msg("iteration %d: cached and uncached features differ", iteration);
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_queue_pops_like_a_sorted_array),
		cmocka_unit_test(test_token_sets_behave_like_bit_sets),
		cmocka_unit_test(test_features_ignore_addresses_and_registers),
		cmocka_unit_test(test_x86_features_do_not_depend_on_earlier_instructions),
	};

	return cmocka_run_group_tests(tests, nullptr, nullptr);
}
