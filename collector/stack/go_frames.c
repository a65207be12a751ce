#include "collector/stack/go_frames.h"

#include "common/build_id.h"
#include "common/error.h"
#include "common/go_table.h"

/* Returns false if allocation fails or frames would exceed range_count_max. */
static bool add_function(bm_go_frames *frames, const struct bm_go_table *table,
			 const struct bm_go_function *function, size_t range_count_max)
{
	struct bm_go_pc_reader reader = bm_go_pc_reader_make(table, function, function->sp_table);
	uint64_t end = function->start;

	for (; !(function->flags & BM_GO_TOP_FRAME) && bm_go_pc_reader_advance(&reader); end = reader.end)
		if (frames->count >= range_count_max ||
		    !bm_vec_push(frames, (struct bm_go_frame_range){ reader.start, reader.value,
								     function->flags & BM_GO_WRITES_SP }))
			return false;
	return bm_vec_push(frames, (struct bm_go_frame_range){ end, .frame_size = -1 });
}

void bm_go_frames_read(int fd, bm_go_frames *frames)
{
	Elf *elf = bm_elf_begin(fd);
	struct bm_go_table table;
	struct bm_error ignored; /* An export of the binary reports it. */

	if (elf && !bm_go_table_open(&table, elf, "", &ignored)) {
		/* Functions share their tables, so a damaged file could describe far more ranges than bytes.
		 */
		size_t range_count_max = table.pc_tables.remaining + table.records.remaining;
		bool is_complete = true;

		for (size_t i = 0; is_complete && i < table.function_count; i++) {
			struct bm_go_function function = bm_go_table_get_function(&table, i);

			is_complete = add_function(frames, &table, &function, range_count_max);
		}
		if (!is_complete)
			bm_vec_free(frames);
	}
	elf_end(elf);
}

struct bm_unwind_rule bm_go_frames_get_rule(const bm_go_frames *frames, uint64_t address, bool is_caller)
{
	size_t count = bm_vec_rank(frames, start, address + 1);
	const struct bm_go_frame_range *range = count ? &frames->items[count - 1] : nullptr;

	if (!range || range->frame_size < 0 || range->frame_size > INT32_MAX - 8)
		return (struct bm_unwind_rule){};
	if (!range->writes_stack_pointer)
		return (struct bm_unwind_rule){ range->frame_size + 8, range->frame_size ? -16 : 0,
						.base = BM_BASE_STACK_POINTER };
	/* A function that calls on another stack either keeps its frame pointer or clears it. */
	if (is_caller && range->frame_size)
		return (struct bm_unwind_rule){ 16, -16, .base = BM_BASE_FRAME_POINTER };
	return (struct bm_unwind_rule){};
}
