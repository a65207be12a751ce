/* build_id.h: the GNU build ID, which identifies an ELF file. */
#pragma once
#include <libelf.h>
#include <stdint.h>

#define BM_HEX_DIGITS "0123456789abcdefABCDEF"

constexpr int BM_BUILD_ID_MAX = 20; /* perf's limit; longer IDs are truncated */
constexpr int BM_BUILD_ID_TEXT_SIZE = 2 * BM_BUILD_ID_MAX + 1;

struct bm_build_id {
	uint8_t size;			/* 0: unknown */
	uint8_t bytes[BM_BUILD_ID_MAX]; /* zero beyond size */
};

/* Returns the ID that consists of the size bytes at bytes, truncated to BM_BUILD_ID_MAX. */
struct bm_build_id bm_build_id_make(const void *bytes, size_t size);
/* Sets *offset and *size to the position of the untruncated build ID in notes, which may be NULL. Returns
 * false if there is none. */
bool bm_build_id_find_note(Elf_Data *notes, size_t *offset, size_t *size);
/* Returns the build ID of elf; its size is 0 if elf has none. */
struct bm_build_id bm_build_id_read(Elf *elf);
/* Returns whether a and b are known and equal. Zero padding, which older perf versions add, is ignored. */
bool bm_build_id_equals(const struct bm_build_id *a, const struct bm_build_id *b);
/* Writes id to text in lower-case hexadecimal, and returns text. */
const char *bm_build_id_format(const struct bm_build_id *id, char text[BM_BUILD_ID_TEXT_SIZE]);
/* Sets *id from the first length characters of text, truncated to BM_BUILD_ID_MAX bytes. Returns false, with
 * *id unchanged, unless they are pairs of hexadecimal digits and no further digit follows. */
bool bm_build_id_parse(const char *text, size_t length, struct bm_build_id *id);
/* Returns a libelf handle for fd, to be released with elf_end(); NULL if the file is not ELF. */
Elf *bm_elf_begin(int fd);
