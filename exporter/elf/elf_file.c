#include "exporter/elf/elf_file.h"

#include "common/code_id.h"
#include "common/error.h"
#include "common/profile/binary_name.h"
#include "common/util.h"

#include <fcntl.h>
#include <inttypes.h>
#include <sys/stat.h>
#include <unistd.h>

static int open_file(struct bm_elf *file, const char *path, struct bm_error *err)
{
	struct stat status;
	GElf_Phdr phdr;

	*file = (struct bm_elf){ .path = strdup(path), .fd = -1 };
	if (!file->path)
		return bm_fail_memory(err);
	/* path may come from a recording, so only regular files are opened: a device or a FIFO could
	 * block. */
	if (stat(path, &status) ||
	    (S_ISREG(status.st_mode) && (file->fd = open(path, O_RDONLY | O_CLOEXEC)) < 0))
		return bm_fail_errno(err, "%s: cannot read", path);
	file->elf = file->fd < 0 ? nullptr : bm_elf_begin(file->fd);
	if (!file->elf || !gelf_getehdr(file->elf, &file->header))
		return bm_fail(err, -ENOEXEC, "%s: not an ELF file%s", path,
			       bm_name_is_kernel(path) || bm_name_get_module_length(path)
				       ? "; if it is compressed, decompress it"
				       : "");

	uint64_t headers_end =
		bm_add_sat(file->header.e_shoff, (uint64_t)file->header.e_shnum * file->header.e_shentsize);

	if (headers_end > (uint64_t)status.st_size)
		return bm_fail(err, -ENOEXEC,
			       "%s: truncated: the file ends at offset %" PRIu64 ", before offset %" PRIu64,
			       path, (uint64_t)status.st_size, headers_end);
	for (int i = 0; gelf_getphdr(file->elf, i, &phdr); i++) {
		struct bm_segment segment = { phdr.p_offset, phdr.p_vaddr, phdr.p_memsz, phdr.p_filesz,
					      phdr.p_flags & PF_X };

		if (phdr.p_type == PT_LOAD && !bm_vec_push(&file->segments, segment))
			return bm_fail_memory(err);
	}
	file->image.pos = (const uint8_t *)elf_rawfile(file->elf, &file->image.remaining);
	file->build_id = bm_build_id_read(file->elf);
	return 0;
}

int bm_elf_open_debug(struct bm_elf *file, const char *path, struct bm_error *err)
{
	int rc = open_file(file, path, err);

	if (rc)
		bm_elf_close(file);
	return rc;
}

int bm_elf_open(struct bm_elf *file, const char *path, struct bm_error *err)
{
	int rc = bm_elf_open_debug(file, path, err);

	bm_vec_each(segment, &file->segments) {
		if (segment->is_code && segment->size && !segment->file_size) {
			rc = bm_fail(
				err, -ENOEXEC,
				"%s: the file contains only debug information; specify the binary itself",
				path);
			bm_elf_close(file);
			break;
		}
	}
	return rc;
}

void bm_elf_close(struct bm_elf *file)
{
	struct bm_elf *debug_files[] = { file->debug, file->supplement, file->package };

	for (size_t i = 0; i < BM_COUNT(debug_files); i++) {
		if (debug_files[i])
			bm_elf_close(debug_files[i]);
		free(debug_files[i]);
	}
	elf_end(file->elf);
	if (file->path && file->fd >= 0)
		close(file->fd);
	free(file->path);
	bm_vec_free(&file->segments);
	*file = (struct bm_elf){};
}

uint64_t bm_elf_compute_code_id(const struct bm_elf *file)
{
	return bm_code_id_compute(file->elf, file->fd, file->build_id.size);
}

struct bm_cursor bm_elf_get_bytes(const struct bm_elf *file, uint64_t address, uint64_t size)
{
	bm_vec_each(segment, &file->segments) {
		uint64_t skipped = address - segment->address, offset = bm_add_sat(segment->offset, skipped);

		if (skipped < segment->file_size && offset < file->image.remaining)
			return bm_cursor_make(
				file->image.pos + offset,
				MIN(size, MIN(segment->file_size - skipped, file->image.remaining - offset)));
	}
	return bm_cursor_make(file->image.pos, 0);
}

const char *bm_elf_read_section_header(const struct bm_elf *file, Elf_Scn *section, GElf_Shdr *header)
{
	size_t names_index = 0;

	elf_getshdrstrndx(file->elf, &names_index);
	if (gelf_getshdr(section, header))
		return elf_strptr(file->elf, names_index, header->sh_name) ?: "";
	*header = (GElf_Shdr){};
	return "";
}

Elf_Scn *bm_elf_find_section(const struct bm_elf *file, GElf_Word type, const char *name, GElf_Shdr *header)
{
	for (Elf_Scn *section = nullptr; (section = elf_nextscn(file->elf, section));) {
		const char *section_name = bm_elf_read_section_header(file, section, header);

		if (name ? !strcmp(section_name, name) : header->sh_type == type)
			return section;
	}
	return nullptr;
}

bool bm_elf_has_section(const struct bm_elf *file, const char *name)
{
	GElf_Shdr header;

	return bm_elf_find_section(file, 0, name, &header);
}

bool bm_elf_is_bolt_output(const struct bm_elf *file)
{
	return bm_elf_has_section(file, ".note.bolt_info") || bm_elf_has_section(file, ".bolt.org.text") ||
	       bm_elf_has_section(file, ".note.bolt_bat");
}

bool bm_elf_is_stripped(const struct bm_elf *file)
{
	GElf_Shdr header;

	return !bm_elf_find_section(file, SHT_SYMTAB, nullptr, &header);
}
