/* elf_file.h: an open ELF file and its loadable segments. Addresses are link-time virtual addresses. */
#pragma once
#include "common/build_id.h"
#include "common/cursor.h"
#include "common/vec.h"

#include <gelf.h>

struct bm_error;

struct bm_segment {
	uint64_t offset, address, size;
	uint64_t file_size;
	bool is_code;
};

struct bm_elf {
	char *path;
	int fd;
	Elf *elf;
	struct bm_cursor image; /* the contents of the file */
	GElf_Ehdr header;
	struct bm_build_id build_id;
	BM_VEC(struct bm_segment) segments; /* PT_LOAD only */
	uint64_t text_address;	   /* added to the addresses in a kernel module's .text; see module_view.h */
	struct bm_elf *debug;	   /* owned, or NULL: the separate debug file */
	struct bm_elf *supplement; /* owned, or NULL: dwz's supplementary debug file */
	struct bm_elf *package;	   /* owned, or NULL: the .dwp package, if it is from an archive */
};

/* Opens the binary at path; the caller calls bm_elf_close(). On failure returns -errno (-ENOEXEC: not ELF,
 * truncated, or only debug information) and leaves file zeroed. */
[[nodiscard]] int bm_elf_open(struct bm_elf *file, const char *path, struct bm_error *err);
/* Opens the ELF file at path, which need not contain code; the caller calls bm_elf_close(). On failure
 * returns -errno (-ENOEXEC: not ELF, or truncated) and leaves file zeroed. */
[[nodiscard]] int bm_elf_open_debug(struct bm_elf *file, const char *path, struct bm_error *err);
/* Closes file and the debug files that it owns, and zeroes it. Accepts a zeroed file. */
void bm_elf_close(struct bm_elf *file);

/* Returns the code ID of file, or 0 if it has no section headers. Reads all of its code. */
uint64_t bm_elf_compute_code_id(const struct bm_elf *file);

/* Returns a cursor over at most size bytes of file from address, within one segment. It is empty if no
 * segment has file contents at address. */
struct bm_cursor bm_elf_get_bytes(const struct bm_elf *file, uint64_t address, uint64_t size);

/* Sets *header to the header of section and returns its name. An unreadable header is zeroed, and an
 * unreadable name is empty. */
const char *bm_elf_read_section_header(const struct bm_elf *file, Elf_Scn *section, GElf_Shdr *header);
/* Returns the first section called name or, if name is NULL, of the given type, and sets *header. Returns
 * NULL if there is none. */
Elf_Scn *bm_elf_find_section(const struct bm_elf *file, GElf_Word type, const char *name, GElf_Shdr *header);
/* Returns whether file has a section called name. */
bool bm_elf_has_section(const struct bm_elf *file, const char *name);
/* Returns whether file has a section that BOLT adds to its output. */
bool bm_elf_is_bolt_output(const struct bm_elf *file);
/* Returns whether file itself has no SHT_SYMTAB section. */
bool bm_elf_is_stripped(const struct bm_elf *file);
