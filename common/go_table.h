/* go_table.h: reads .gopclntab, the table of functions, lines and inlined calls that every Go binary keeps
 * for its runtime. Supports the format of Go 1.20 and later, for 64-bit little-endian targets. Addresses are
 * link-time addresses. Nothing is allocated, and threads may share a table. */
#pragma once
#include "common/cursor.h"

#include <libelf.h>

struct bm_error;

/* Borrows the bytes of the ELF file, which must stay open. A zeroed table has no functions. */
struct bm_go_table {
	size_t function_count;
	uint64_t text_start;
	struct bm_cursor names, unit_files, file_names, pc_tables, records;
	struct bm_cursor function_data; /* has the inline trees */
	uint8_t pc_quantum;
	uint8_t wrapper_id; /* the function ID of compiler-generated wrappers, which varies between releases
			     */
};

enum bm_go_function_flag {
	BM_GO_TOP_FRAME = 1, /* The function has no caller. */
	BM_GO_WRITES_SP = 2, /* It sets the stack pointer to an arbitrary value. */
};

struct bm_go_function {
	uint64_t start, end; /* end includes the padding before the next function */
	const char *name;
	/* Offsets for bm_go_pc_reader_make(), or 0. The values are the size of the frame without the return
	 * address, an index for bm_go_table_get_file(), the line, and an index for bm_go_table_read_call().
	 */
	uint32_t sp_table, file_table, line_table, inline_table;
	uint32_t inline_tree; /* offset in function_data, or UINT32_MAX */
	uint32_t first_file;
	uint32_t start_line;
	uint8_t id, flags;
};

/* Finds the table of elf, and checks the record of each function. table is zeroed if elf is not a Go binary,
 * and on failure. Fails with -ENOTSUP for a known format that is too old or not for a 64-bit little-endian
 * target, and with -ENODATA for a damaged table or an unknown version. path is for the message. */
[[nodiscard]] int bm_go_table_open(struct bm_go_table *table, Elf *elf, const char *path,
				   struct bm_error *err);

/* Returns the function with the given index, below table->function_count. Functions are sorted by address. */
struct bm_go_function bm_go_table_get_function(const struct bm_go_table *table, size_t index);
/* Sets *function to the function that contains address. Returns false if there is none. */
[[nodiscard]] bool bm_go_table_find_function(const struct bm_go_table *table, uint64_t address,
					     struct bm_go_function *function);

/* Returns the path of the source file with the given index in function; NULL if there is none. */
const char *bm_go_table_get_file(const struct bm_go_table *table, const struct bm_go_function *function,
				 int32_t index);

struct bm_go_inlined_call {
	const char *name;
	uint64_t call_address; /* of an instruction whose source position is that of the call */
	uint32_t start_line;
	uint8_t id;
};

/* Sets *call to the item with the given index in the inline tree of function. Returns false if it is
 * invalid. */
[[nodiscard]] bool bm_go_table_read_call(const struct bm_go_table *table,
					 const struct bm_go_function *function, uint32_t index,
					 struct bm_go_inlined_call *call);

/* Decodes a table that maps the addresses of a function to values. value applies to [start, end). */
struct bm_go_pc_reader {
	uint64_t start, end;
	int32_t value;
	struct bm_cursor bytes; /* overrun is set if the table is damaged */
	uint64_t function_start, function_end;
	uint8_t quantum;
};

/* Returns a reader that is before the first range of the table of function at offset. */
struct bm_go_pc_reader bm_go_pc_reader_make(const struct bm_go_table *table,
					    const struct bm_go_function *function, uint32_t offset);
/* Advances reader to its next range, which is not empty. Returns false at the end, or if the table is
 * damaged. */
[[nodiscard]] bool bm_go_pc_reader_advance(struct bm_go_pc_reader *reader);
