/* unwind_target.c: the target for the collector's unwind rules. */
#include "collector/stack/unwind_table.h"
#include "tests/fuzz/targets.h"

#include <unistd.h>

constexpr size_t OFFSET_COUNT_MAX = 1024;

/* data is an ELF file. */
bool fuzz_unwind_table(const uint8_t *data, size_t size)
{
	char path[TEMPORARY_PATH_SIZE];
	FILE *file = create_memory_file(path);

	FUZZ_CHECK((!size || fwrite(data, size, 1, file) == 1) && !fflush(file));

	struct bm_unwind_table *table = bm_unwind_table_new(dup(fileno(file)));
	bool has_rule = false;

	FUZZ_CHECK(table);
	for (size_t offset = 0; offset <= size; offset += size / OFFSET_COUNT_MAX + 1) {
		struct bm_unwind_rule leaf = bm_unwind_table_get_leaf_rule(table, offset);
		struct bm_unwind_rule caller = bm_unwind_table_get_caller_rule(table, offset);

		FUZZ_CHECK(!leaf.is_return_address && (leaf.base == BM_BASE_UNKNOWN || leaf.cfa_offset >= 8));
		FUZZ_CHECK(caller.base == BM_BASE_UNKNOWN || caller.cfa_offset >= 8);
		has_rule |= caller.base != BM_BASE_UNKNOWN;
	}
	bm_unwind_table_free(table);
	fclose(file);
	return has_rule;
}
