#include "exporter/elf/eh_frame.h"

#include "common/hash_map.h"
#include "common/util.h"

#include <dwarf.h>
#include <elfutils/libdw.h>

/* Reads a value in the given DW_EH_PE encoding. A byte's pointer plus bias is its link-time address. */
static uint64_t read_encoded(struct bm_cursor *cursor, uint8_t encoding, uint64_t bias)
{
	static const uint8_t sizes[8] = {
		[DW_EH_PE_absptr] = 8, [DW_EH_PE_udata2] = 2, [DW_EH_PE_udata4] = 4, [DW_EH_PE_udata8] = 8
	};

	if (encoding == DW_EH_PE_omit)
		return 0;

	size_t size = sizes[encoding & 7];
	uint64_t base = (encoding & 0x70) == DW_EH_PE_pcrel ? (uintptr_t)cursor->pos + bias : 0, value;
	bool is_signed = encoding & DW_EH_PE_signed;

	if (size)
		value = bm_cursor_read_uint(cursor, size);
	else
		value = is_signed ? (uint64_t)bm_cursor_read_sleb128(cursor) : bm_cursor_read_uleb128(cursor);
	if (size && is_signed)
		value = (uint64_t)((int64_t)(value << (64 - 8 * size)) >> (64 - 8 * size));
	return value ? base + value : 0;
}

/* How the FDEs of a CIE encode their addresses. */
struct cie_encodings {
	uint8_t code, lsda;
};

static struct cie_encodings read_encodings(const Dwarf_CIE *cie)
{
	struct bm_cursor data = bm_cursor_make(cie->augmentation_data, cie->augmentation_data_size);
	struct cie_encodings encodings = { DW_EH_PE_absptr, DW_EH_PE_omit };

	for (const char *letter = cie->augmentation; *letter; letter++) {
		if (*letter == 'R')
			encodings.code = bm_cursor_read_u8(&data);
		else if (*letter == 'L')
			encodings.lsda = bm_cursor_read_u8(&data);
		else if (*letter == 'P')
			read_encoded(&data, bm_cursor_read_u8(&data), 0);
	}
	return encodings;
}

static bool add_frame(const Dwarf_FDE *fde, struct cie_encodings encodings, uint64_t bias, bm_frames *frames)
{
	struct bm_cursor data = bm_cursor_make(fde->start, (size_t)(fde->end - fde->start));
	struct bm_frame frame;

	frame.start = read_encoded(&data, encodings.code, bias);
	frame.end = frame.start + read_encoded(&data, encodings.code & 0x0f, 0);
	frame.lsda_address = encodings.lsda != DW_EH_PE_omit && bm_cursor_read_uleb128(&data)
				     ? read_encoded(&data, encodings.lsda, bias)
				     : 0;
	return data.overrun || !frame.start || frame.end <= frame.start || bm_vec_push(frames, frame);
}

static int compare_by_start(const void *left, const void *right)
{
	const struct bm_frame *a = left, *b = right;

	return bm_compare_u64(a->start, b->start) ?: bm_compare_u64(a->end, b->end);
}

/* Linkers emit most frames in order, so only the outliers are sorted and then merged in, which is measurably
 * faster than a full sort. Returns false if out of memory. */
static bool sort_frames(bm_frames *frames)
{
	struct bm_frame *items = frames->items;
	bm_frames outliers = {};
	size_t kept = 0;

	bm_vec_each(frame, frames) {
		/* Either frame of an inverted pair may be the outlier, so both are removed. */
		if (!kept || compare_by_start(&items[kept - 1], frame) <= 0) {
			items[kept++] = *frame;
		} else if (!bm_vec_push(&outliers, items[--kept]) || !bm_vec_push(&outliers, *frame)) {
			bm_vec_free(&outliers);
			return false;
		}
	}
	bm_vec_sort(&outliers, compare_by_start);
	for (size_t remaining = outliers.count, end = frames->count; remaining;)
		items[--end] = kept && compare_by_start(&items[kept - 1], &outliers.items[remaining - 1]) > 0
				       ? items[--kept]
				       : outliers.items[--remaining];
	bm_vec_free(&outliers);
	return true;
}

bool bm_eh_frame_read(const struct bm_elf *file, bm_frames *frames)
{
	GElf_Shdr header;
	Elf_Data *data = elf_rawdata(bm_elf_find_section(file, 0, ".eh_frame", &header), nullptr);
	BM_VEC(struct cie_encodings) cies = {};
	struct bm_hash_map cie_positions = {}; /* maps a CIE's offset to its index in cies plus one */
	Dwarf_CFI_Entry entry;
	uint64_t position;
	bool ok = true;

	/* The addresses in a relocatable file are unresolved. */
	if (!data || !data->d_buf || file->header.e_type == ET_REL)
		return true;
	for (Dwarf_Off offset = 0, next;
	     ok && !dwarf_next_cfi(file->header.e_ident, data, true, offset, &next, &entry); offset = next) {
		if (dwarf_cfi_cie_p(&entry))
			ok = bm_vec_push(&cies, read_encodings(&entry.cie)) &&
			     bm_hash_map_put(&cie_positions, offset, cies.count);
		else if (cies.count && (position = bm_hash_map_get(&cie_positions, entry.fde.CIE_pointer)))
			ok = add_frame(&entry.fde, cies.items[position - 1],
				       header.sh_addr - (uintptr_t)data->d_buf, frames);
	}
	bm_vec_free(&cies);
	bm_hash_map_free(&cie_positions);
	return ok && sort_frames(frames);
}

bool bm_eh_frame_read_landing_pads(const struct bm_elf *file, const struct bm_frame *frame,
				   bm_addresses *pads)
{
	if (!frame->lsda_address)
		return true;

	struct bm_cursor table = bm_elf_get_bytes(file, frame->lsda_address, UINT64_MAX);
	uint64_t bias = frame->lsda_address - (uintptr_t)table.pos;
	uint8_t encoding = bm_cursor_read_u8(&table);
	uint64_t base = encoding == DW_EH_PE_omit ? frame->start : read_encoded(&table, encoding, bias);

	if (bm_cursor_read_u8(&table) != DW_EH_PE_omit)
		bm_cursor_read_uleb128(&table); /* type table offset */
	encoding = bm_cursor_read_u8(&table);

	uint64_t size = bm_cursor_read_uleb128(&table);

	table.remaining = MIN(table.remaining, size);
	/* A call site is (start, length, landing pad, action). There is at most one for each code byte. */
	for (uint64_t remaining = frame->end - frame->start; remaining && table.remaining && !table.overrun;
	     remaining--) {
		read_encoded(&table, encoding, bias);
		read_encoded(&table, encoding, bias);

		uint64_t pad = read_encoded(&table, encoding, bias);

		bm_cursor_read_uleb128(&table);
		if (pad && !table.overrun && !bm_vec_push(pads, base + pad))
			return false;
	}
	return true;
}
