/* relocations.h: resolves the absolute addresses and offsets in the metadata of a kernel module. */
#pragma once
#include "exporter/elf/elf_file.h"

/* Applies the absolute relocations of section, in the relocatable file, to the size bytes of its contents. A
 * symbol in .text is moved by file->text_address. Skips other and invalid relocations. */
void bm_elf_apply_relocations(const struct bm_elf *file, Elf_Scn *section, uint8_t *bytes, size_t size);
