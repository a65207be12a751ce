/* functions.h: the address ranges of a binary's functions, from its symbols and PLT stubs. */
#pragma once
#include "common/range_index.h"
#include "exporter/elf/clone_suffix.h"
#include "exporter/elf/symbols.h"

struct bm_function {
	uint64_t start, end;
	/* The mangled name of its first alias; "callee@PLT" for a PLT stub, or the section name for a PLT
	 * header. Valid until the file is closed or the list is freed. */
	const char *name;
	bool is_stub;
	bool has_unknown_size; /* No symbol gives its size. */
};

/* Sorted by address, without overlaps. Aliases are merged into one function. */
typedef struct {
	struct bm_function *items;
	size_t count, capacity;
	char *stub_names; /* owned storage for the "callee@PLT" names */
	struct bm_range_index index;
	bm_symbols symbols; /* owned: all symbols of the file */
} bm_functions;

/* Fills the zeroed functions from the symbols and PLT stubs of file; the caller calls bm_functions_free(). A
 * label outside every function counts as a function. A symbol without a size extends to the next function or
 * the end of its section. Fails like bm_symbols_read(), and then leaves functions zeroed. */
[[nodiscard]] int bm_functions_read(const struct bm_elf *file, bm_functions *functions, struct bm_error *err);
/* Frees and zeroes functions. Accepts a zeroed list. */
void bm_functions_free(bm_functions *functions);

/* Returns whether function, which may be NULL, contains address. */
static inline bool bm_function_contains(const struct bm_function *function, uint64_t address)
{
	return function && function->start <= address && address < function->end;
}

/* Returns the function that contains address, or NULL. hint, which may be NULL, is checked first. */
static inline const struct bm_function *bm_functions_find(const bm_functions *functions,
							  const struct bm_function *hint, uint64_t address)
{
	if (bm_function_contains(hint, address))
		return hint;

	size_t end = bm_range_index_find_lower_bound(&functions->index, address + 1);

	return end && address < functions->items[end - 1].end ? &functions->items[end - 1] : nullptr;
}

/* Returns the sorted rows whose first key is in function, borrowed from rows. */
static inline struct bm_rows bm_function_get_rows(const struct bm_function *function,
						  const struct bm_rows *rows)
{
	return bm_rows_find_range(rows, function->start, function->end);
}

/* Returns whether function, which may be NULL, is a .cold or .warm fragment of a split function. */
static inline bool bm_function_is_fragment(const struct bm_function *function)
{
	return function && function->name && bm_is_fragment_name(function->name);
}
