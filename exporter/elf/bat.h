/* bat.h: BOLT address translation (BAT). Reads the note that llvm-bolt -enable-bat adds to its output, and
 * translates output addresses to offsets in the functions of BOLT's input. The note has no input addresses:
 * a function is identified by the symbol of its hot fragment. A loaded note may be shared between threads. */
#pragma once
#include "exporter/elf/elf_file.h"

#define BM_BAT_SECTION ".note.bolt_bat"

/* The start of an output block, or a branch or call instruction inside one. */
struct bm_bat_entry {
	uint64_t address;     /* in the output; the end of the hot fragment for a block that BOLT deleted */
	uint64_t block_hash;  /* of the input block; 0 for a branch, or if no input block starts here */
	uint32_t block_index; /* in the input function; valid if block_hash is not 0 */
	uint32_t input_offset : 31;
	bool is_branch : 1;
};

/* The table of one fragment of an output function. */
struct bm_bat_table {
	uint64_t address;
	uint64_t hot_address; /* of the function's hot fragment, which has a table; address if this is it */
	uint32_t first_entry, entry_count; /* in bm_bat.entries; sorted by address, which may repeat */
	/* The other fields describe the input function, and are set only for a hot fragment. */
	uint64_t function_hash;
	uint32_t block_count;
	uint32_t first_secondary, secondary_count; /* in bm_bat.secondary_offsets */
};

/* A zeroed one has no tables, and so describes a binary that BOLT did not change. */
struct bm_bat {
	BM_VEC(struct bm_bat_table) tables; /* sorted by address */
	BM_VEC(struct bm_bat_entry) entries;
	BM_VEC(uint32_t) secondary_offsets; /* the input offsets of secondary entry points */
	bool has_moved_functions; /* BOLT had relocations; otherwise it rewrote hot fragments in place. */
};

/* Reads the note of file, as BOLT 19 to 22 write it; the caller calls bm_bat_free(). A file that is not
 * BOLT's output yields no tables. On failure returns -errno (-ENODATA: BOLT's output without the note;
 * -EBADMSG: another encoding, or corrupt) and leaves bat zeroed. */
[[nodiscard]] int bm_bat_read(struct bm_bat *bat, const struct bm_elf *file, struct bm_error *err);
/* Decodes section, the contents of BM_BAT_SECTION; the caller calls bm_bat_free(). On failure returns -ENOMEM
 * or -EBADMSG, with the cause and its offset in err, and leaves bat zeroed. */
[[nodiscard]] int bm_bat_parse(struct bm_bat *bat, struct bm_cursor section, struct bm_error *err);
/* Frees and zeroes bat. Accepts a zeroed one. */
void bm_bat_free(struct bm_bat *bat);

/* Returns the table of the fragment that starts at fragment_address, or NULL if BOLT left that code alone. */
const struct bm_bat_table *bm_bat_find_table(const struct bm_bat *bat, uint64_t fragment_address);
/* Returns the last entry of table at or before address, or NULL if there is none. */
const struct bm_bat_entry *bm_bat_find_entry(const struct bm_bat *bat, const struct bm_bat_table *table,
					     uint64_t address);

enum bm_bat_role {
	/* Yields the input branch, or else an earlier call or the start of its input block. */
	BM_BAT_SOURCE,
	/* Exact at the start of a block. Elsewhere assumes that BOLT kept the instruction sizes. */
	BM_BAT_TARGET,
};

struct bm_bat_location {
	uint64_t hot_address; /* the output address of the function's hot fragment */
	uint64_t input_offset;
};

/* Translates address, which is in the output symbol that starts at fragment_address (a bm_function's start).
 * Returns false if that fragment has no table; *location then has the untranslated offset. */
bool bm_bat_translate(const struct bm_bat *bat, uint64_t fragment_address, uint64_t address,
		      enum bm_bat_role role, struct bm_bat_location *location);
