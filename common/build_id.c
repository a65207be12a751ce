#include "common/build_id.h"

#include "common/util.h"

#include <gelf.h>
#include <stdio.h>
#include <stdlib.h>

struct bm_build_id bm_build_id_make(const void *bytes, size_t size)
{
	struct bm_build_id id = { .size = (uint8_t)MIN(size, BM_BUILD_ID_MAX) };

	if (id.size)
		memcpy(id.bytes, bytes, id.size);
	return id;
}

bool bm_build_id_find_note(Elf_Data *notes, size_t *offset, size_t *size)
{
	size_t next_offset = 0, name_offset;
	GElf_Nhdr note;

	while (notes && (next_offset = gelf_getnote(notes, next_offset, &note, &name_offset, offset))) {
		*size = note.n_descsz;
		if (note.n_type == NT_GNU_BUILD_ID && note.n_namesz == 4 &&
		    !memcmp((const char *)notes->d_buf + name_offset, "GNU", 4))
			return true;
	}
	return false;
}

static struct bm_build_id find_in_notes(Elf_Data *notes)
{
	size_t offset, size;

	if (!bm_build_id_find_note(notes, &offset, &size))
		return (struct bm_build_id){};
	return bm_build_id_make((const char *)notes->d_buf + offset, size);
}

struct bm_build_id bm_build_id_read(Elf *elf)
{
	struct bm_build_id id = {};
	GElf_Phdr segment;
	GElf_Shdr header;

	/* Search segments first, since stripping preserves them; kernel modules have only sections. */
	for (int i = 0; !id.size && gelf_getphdr(elf, i, &segment); i++) {
		int64_t offset = (int64_t)segment.p_offset;

		if (segment.p_type != PT_NOTE)
			continue;
		if (segment.p_align == 8)
			id = find_in_notes(elf_getdata_rawchunk(elf, offset, segment.p_filesz, ELF_T_NHDR8));
		/* Some linkers put notes that are aligned to 4 bytes in a segment that is aligned to 8. */
		if (!id.size)
			id = find_in_notes(elf_getdata_rawchunk(elf, offset, segment.p_filesz, ELF_T_NHDR));
	}
	for (Elf_Scn *section = nullptr; !id.size && (section = elf_nextscn(elf, section));)
		if (gelf_getshdr(section, &header) && header.sh_type == SHT_NOTE)
			id = find_in_notes(elf_getdata(section, nullptr));
	return id;
}

Elf *bm_elf_begin(int fd)
{
	elf_version(EV_CURRENT);

	Elf *elf = elf_begin(fd, ELF_C_READ_MMAP, nullptr);

	if (elf_kind(elf) == ELF_K_ELF)
		return elf;
	elf_end(elf);
	return nullptr;
}

bool bm_build_id_equals(const struct bm_build_id *a, const struct bm_build_id *b)
{
	return a->size && b->size && !memcmp(a->bytes, b->bytes, BM_BUILD_ID_MAX);
}

const char *bm_build_id_format(const struct bm_build_id *id, char text[BM_BUILD_ID_TEXT_SIZE])
{
	text[0] = 0;
	for (size_t i = 0; i < id->size; i++)
		snprintf(text + 2 * i, 3, "%02x", id->bytes[i]);
	return text;
}

bool bm_build_id_parse(const char *text, size_t length, struct bm_build_id *id)
{
	if (!length || length % 2 || strspn(text, BM_HEX_DIGITS) != length)
		return false;
	*id = (struct bm_build_id){ .size = (uint8_t)MIN(length / 2, BM_BUILD_ID_MAX) };
	for (size_t i = 0; i < id->size; i++)
		id->bytes[i] = (uint8_t)strtoul((char[]){ text[2 * i], text[2 * i + 1], 0 }, nullptr, 16);
	return true;
}
