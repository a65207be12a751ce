/* symbols.h: reads the symbols of a binary from its .symtab, else from its debug file, else from its
 * .dynsym and .gopclntab. */
#pragma once
#include "common/profile/rows.h"
#include "exporter/elf/elf_file.h"

struct bm_symbol {
	uint64_t address, size;
	uint64_t section_end;
	const char *name; /* valid while the file is open */
	uint32_t table_index;
	uint16_t section_index;
	uint8_t type; /* STT_* */
	bool is_local : 1, is_in_code : 1;
};

/* Sorted by address. At equal addresses functions come first, and then symbol table order applies. */
typedef BM_VEC(struct bm_symbol) bm_symbols;

/* Fills the empty symbols with file's symbols in allocated sections, except section, file and TLS symbols.
 * only_functions keeps only STT_FUNC. The caller frees symbols. Fails with -ENOMEM, or with -ENODATA for a
 * stripped Go binary whose table is damaged or of an unknown version. */
[[nodiscard]] int bm_symbols_read(const struct bm_elf *file, bool only_functions, bm_symbols *symbols,
				  struct bm_error *err);

/* Appends file's STT_FILE symbols to symbols in table order, with only name and table_index set. Each names
 * the source of the local symbols that follow it. Returns false if out of memory. */
[[nodiscard]] bool bm_symbols_read_sources(const struct bm_elf *file, bm_symbols *symbols);

/* Returns 'x' or 'd' if symbol is an AArch64 mapping symbol for code or data; otherwise 0. */
static inline char bm_symbol_get_mapping_type(const struct bm_symbol *symbol)
{
	const char *name = symbol->name;

	if (name[0] != '$' || (name[1] != 'x' && name[1] != 'd'))
		return 0;
	return !name[2] || name[2] == '.' ? name[1] : 0;
}

/* Sets *address to the value of the first defined symbol called name. Returns false if there is none. */
[[nodiscard]] bool bm_symbols_find_address(const struct bm_elf *file, const char *name, uint64_t *address);
