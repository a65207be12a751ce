#include "collector/stack/frame_info.h"
#include "common/util.h"
#include "tests/unit/property.h"

#include <dwarf.h>

constexpr uint64_t SECTION_ADDRESS = 0x5000;
constexpr uint64_t FUNCTION_ADDRESS = 0x1000;
constexpr uint32_t FUNCTION_SIZE = 32;
constexpr size_t INSTRUCTIONS_SIZE = 24; /* padded with DW_CFA_nop */

struct [[gnu::packed]] section {
	uint32_t cie_size, cie_id;
	uint8_t cie[16];
	uint32_t fde_size, cie_distance, function_distance, function_size;
	uint8_t augmentation_size, instructions[INSTRUCTIONS_SIZE];
};

/* Returns the rule at an offset in a function with instructions, from the first size bytes of its section. */
static struct bm_unwind_rule find_rule(const uint8_t instructions[INSTRUCTIONS_SIZE], size_t size,
				       uint64_t offset)
{
	struct section section = {
		.cie_size = offsetof(struct section, fde_size) - 4,
		.cie = { 1, 'z', 'R', 0, 1, 0x78, 16, 1, 0x1b, DW_CFA_def_cfa, 7, 8, DW_CFA_offset + 16, 1 },
		.fde_size = sizeof(section) - offsetof(struct section, cie_distance),
		.cie_distance = offsetof(struct section, cie_distance),
		.function_distance = (uint32_t)(FUNCTION_ADDRESS - SECTION_ADDRESS -
						offsetof(struct section, function_distance)),
		.function_size = FUNCTION_SIZE,
	};
	struct bm_frame_info info = {};
	struct bm_unwind_rule rule = {};

	memcpy(section.instructions, instructions, INSTRUCTIONS_SIZE);
	bm_frame_info_init(&info, bm_cursor_make(&section, size), SECTION_ADDRESS);
	assert_int_equal(bm_frame_info_find_rule(&info, FUNCTION_ADDRESS + offset, &rule),
			 size == sizeof(section) && offset < FUNCTION_SIZE);
	bm_frame_info_free(&info);
	return rule;
}

static void test_rules_follow_prologue_and_early_epilogue(void **)
{
	static const uint8_t instructions[INSTRUCTIONS_SIZE] = {
		DW_CFA_advance_loc + 1,
		DW_CFA_def_cfa_offset,
		16,
		DW_CFA_offset + 6,
		2,
		DW_CFA_advance_loc + 3,
		DW_CFA_def_cfa_register,
		6,
		DW_CFA_advance_loc1,
		6,
		DW_CFA_remember_state,
		DW_CFA_def_cfa,
		7,
		8,
		DW_CFA_restore + 6,
		DW_CFA_advance_loc + 1,
		DW_CFA_restore_state,
	};
	static const struct {
		uint64_t offset;
		struct bm_unwind_rule rule;
	} cases[] = {
		{ 0, { 8, .base = BM_BASE_STACK_POINTER } },
		{ 3, { 16, -16, .base = BM_BASE_STACK_POINTER } },
		{ 4, { 16, -16, .base = BM_BASE_FRAME_POINTER } },
		{ 10, { 8, .base = BM_BASE_STACK_POINTER } },
		{ 11, { 16, -16, .base = BM_BASE_FRAME_POINTER } },
		{ FUNCTION_SIZE, {} },
	};

	for (size_t i = 0; i < BM_COUNT(cases); i++) {
		struct bm_unwind_rule rule = find_rule(instructions, sizeof(struct section), cases[i].offset);

		assert_memory_equal(&rule, &cases[i].rule, sizeof(rule));
	}
	for (size_t size = 0; size < sizeof(struct section); size++)
		find_rule(instructions, size, 0);
}

static void test_unsupported_instructions_give_no_rule(void **)
{
	uint8_t cases[][INSTRUCTIONS_SIZE] = {
		{}, /* filled below */
		{ DW_CFA_restore_state },
		{ DW_CFA_set_loc },
		{ DW_CFA_def_cfa_register, 3 },
		{ DW_CFA_def_cfa_expression, 100 },
		{ DW_CFA_def_cfa_offset, 0xff, 0xff, 0xff, 0xff, 0x7f },
		{ DW_CFA_undefined, 16 },
		{ DW_CFA_register, 6, 9 },
		{ DW_CFA_offset + 0, 2 }, /* RAX, as in the exception unwinder */
	};

	memset(cases[0], DW_CFA_remember_state, INSTRUCTIONS_SIZE);
	for (size_t i = 0; i < BM_COUNT(cases); i++)
		if (find_rule(cases[i], sizeof(struct section), 0).base != BM_BASE_UNKNOWN)
			fail_msg("case %zu has a rule", i);
}

static void test_large_register_number_is_ignored(void **)
{
	static const uint8_t instructions[INSTRUCTIONS_SIZE] = {
		DW_CFA_offset_extended, 0xff, 0xff, 0xff, 0x20, 3
	};

	assert_int_equal(find_rule(instructions, sizeof(struct section), 0).base, BM_BASE_STACK_POINTER);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_rules_follow_prologue_and_early_epilogue),
		cmocka_unit_test(test_unsupported_instructions_give_no_rule),
		cmocka_unit_test(test_large_register_number_is_ignored),
	};

	return cmocka_run_group_tests(tests, nullptr, nullptr);
}
