/* symbol_names.h: BOLT's names for a binary's functions and data. For BOLT's output, these are the names in
 * its input. */
#pragma once
#include "exporter/disasm/disassembly.h"
#include "exporter/elf/bat.h"
#include "exporter/elf/functions.h"

#include <stdio.h>

/* May be shared between threads. */
struct bm_bolt_names {
	const struct bm_disasm *disasm;
	uint32_t *ordinals; /* by symbol: 0 if global, else its ordinal among local symbols of that name */
	/* Only for BOLT's output, by symbol: the source file of a local function, or NULL. Its ordinal then
	 * counts only the symbols of that file name. */
	const char **sources;
	char *_Atomic *function_names; /* by function: its escaped name, cached on first use */
};

/* Numbers the local symbols of disasm, which must outlive names and whose note is bat. The caller calls
 * bm_bolt_names_free(). If out of memory, returns false and leaves names zeroed. */
[[nodiscard]] bool bm_bolt_names_init(struct bm_bolt_names *names, const struct bm_disasm *disasm,
				      const struct bm_bat *bat);
/* Frees and zeroes names. Accepts a zeroed one. */
void bm_bolt_names_free(struct bm_bolt_names *names);

/* Returns the name of function, with a backslash before each space and backslash, or NULL if out of memory.
 * names owns it. */
const char *bm_bolt_get_function_name(const struct bm_bolt_names *names, const struct bm_function *function);

/* Writes "KIND NAME OFFSET " for offset in function, or the unknown location if function is NULL. is_access
 * selects the kind for memory profiles. Returns false if out of memory. */
[[nodiscard]] bool bm_bolt_write_location(const struct bm_bolt_names *names,
					  const struct bm_function *function, uint64_t offset, bool is_access,
					  FILE *out);
/* Writes "KIND NAME OFFSET " for the data at address. Returns false if out of memory. */
[[nodiscard]] bool bm_bolt_write_data_location(const struct bm_bolt_names *names, uint64_t address,
					       FILE *out);

/* Writes the line "KEYWORD EVENT", with '_' for each non-graphic character of event. */
void bm_bolt_write_event(const char *event, const char *keyword, FILE *out);
