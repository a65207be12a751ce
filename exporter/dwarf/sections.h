/* sections.h: DWARF sections in memory, and libdw handles on any subset of them.
 * A libdw handle belongs to one thread, and libdw 0.188 reads neither zstd sections nor .dwp packages. So
 * sections are decompressed here, once, and each thread opens its own handles on the same bytes. */
#pragma once
#include "exporter/elf/elf_file.h"

#include <elfutils/libdw.h>
#include <limits.h>

enum bm_dwarf_section {
	BM_DWARF_INFO,
	BM_DWARF_ABBREV,
	BM_DWARF_STR,
	BM_DWARF_STR_OFFSETS,
	BM_DWARF_ADDR,
	BM_DWARF_LINE,
	BM_DWARF_LINE_STR,
	BM_DWARF_RANGES,
	BM_DWARF_RNGLISTS,
	BM_DWARF_CU_INDEX,
	BM_DWARF_SECTIONS
};

struct bm_dwarf_sections {
	const struct bm_elf *file;
	struct bm_cursor data[BM_DWARF_SECTIONS];   /* empty if the section is absent */
	void *buffers[BM_DWARF_SECTIONS];	    /* owned: decompressed or copied bytes, or NULL */
	const struct bm_dwarf_sections *supplement; /* borrowed; may be NULL */
};

/* Returns up to size bytes of section from offset; an empty cursor if offset is out of range. */
struct bm_cursor bm_dwarf_slice(struct bm_cursor section, uint64_t offset, uint64_t size);

/* Returns whether file has a .debug_info section with contents. */
bool bm_dwarf_is_present(const struct bm_elf *file);
/* Returns binary or its debug file, whichever has the debug information; NULL if neither has. */
const struct bm_elf *bm_dwarf_find_file(const struct bm_elf *binary);
/* Writes to path the .dwp package next to file or its debug file. Returns false if there is none. */
bool bm_dwarf_find_package(const struct bm_elf *file, char path[PATH_MAX]);

/* Returns the path of the dwz supplementary file of file and sets *id to its ID; NULL if file needs none. A
 * DWARF 5 supplementary file has no build ID: for such a file itself, the path is empty and *id is its
 * own. */
const char *bm_dwarf_get_supplement(const struct bm_elf *file, struct bm_build_id *id);

/* Reads the DWARF sections of file, .dwo sections included. file must outlive sections. On failure sections
 * is zeroed. */
int bm_dwarf_sections_read(struct bm_dwarf_sections *sections, const struct bm_elf *file, unsigned threads,
			   struct bm_error *err);
/* Frees sections. Accepts a zeroed struct. */
void bm_dwarf_sections_free(struct bm_dwarf_sections *sections);

/* Returns the bytes of the section kind, after copying them if they are read-only; NULL if out of memory. */
uint8_t *bm_dwarf_make_writable(struct bm_dwarf_sections *sections, enum bm_dwarf_section kind);

/* Opens a libdw handle on sections, whose bytes must outlive it. Returns NULL on failure; errno is then
 * ENOMEM, or dwarf_errmsg() may have the cause. */
Dwarf *bm_dwarf_open(const struct bm_dwarf_sections *sections);
/* Closes a handle from bm_dwarf_open(). Accepts NULL. */
void bm_dwarf_close(Dwarf *dwarf);
