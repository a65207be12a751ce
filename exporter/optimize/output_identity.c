#include "exporter/optimize/output_identity.h"

#include "common/util.h"

#include <sys/mman.h>
#include <xxhash.h>

struct mutable_bytes {
	uint8_t *data;
	size_t size;
};

/* Returns the size bytes at offset of image; none if they are out of bounds. */
static struct mutable_bytes get_slice(struct mutable_bytes image, uint64_t offset, uint64_t size)
{
	return bm_add_sat(offset, size) <= image.size ? (struct mutable_bytes){ image.data + offset, size }
						      : (struct mutable_bytes){};
}

/* Renames the section to "debuglink", a suffix of its name, which no tool looks for. Removing it would
 * renumber the other sections. */
static void disable_debug_link(const struct bm_elf *file, struct mutable_bytes image)
{
	GElf_Shdr header;
	Elf_Scn *section = bm_elf_find_section(file, 0, ".gnu_debuglink", &header);

	if (!section)
		return;

	struct mutable_bytes entry =
		get_slice(image, file->header.e_shoff + elf_ndxscn(section) * sizeof(header), sizeof(header));

	header.sh_name += strlen(".gnu_");
	if (entry.size)
		memcpy(entry.data, &header, entry.size);
}

/* Returns the descriptor of the build ID note in image; it is empty if there is none. */
static struct mutable_bytes find_build_id(const struct bm_elf *file, struct mutable_bytes image)
{
	GElf_Shdr header;

	for (Elf_Scn *section = nullptr; (section = elf_nextscn(file->elf, section));) {
		size_t offset, size;

		if (gelf_getshdr(section, &header) && header.sh_type == SHT_NOTE &&
		    bm_build_id_find_note(elf_getdata(section, nullptr), &offset, &size))
			return get_slice(image, bm_add_sat(header.sh_offset, offset), size);
	}
	return (struct mutable_bytes){};
}

/* Fills id, which is part of image, from the hash that image has while id is zero. */
static void compute_build_id(struct mutable_bytes image, struct mutable_bytes id)
{
	XXH128_canonical_t digest, block;

	memset(id.data, 0, id.size);
	XXH128_canonicalFromHash(&digest, XXH3_128bits(image.data, image.size));
	for (size_t offset = 0; offset < id.size; offset += sizeof(block)) {
		XXH128_canonicalFromHash(&block, XXH3_128bits_withSeed(&digest, sizeof(digest), offset));
		memcpy(id.data + offset, &block, MIN(sizeof(block), id.size - offset));
	}
}

bool bm_output_assign_identity(const struct bm_elf *file, int fd, struct bm_build_id *id)
{
	size_t size = file->image.remaining;
	struct mutable_bytes image = { mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0), size };

	if (image.data == MAP_FAILED)
		return false;
	disable_debug_link(file, image);

	struct mutable_bytes descriptor = find_build_id(file, image);

	if (descriptor.size)
		compute_build_id(image, descriptor);
	*id = bm_build_id_make(descriptor.data, descriptor.size);
	return !munmap(image.data, image.size);
}
