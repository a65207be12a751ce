#include "exporter/mapping/similarity/insn_features.h"

#include "exporter/mapping/similarity/tokens.h"

#include <xxhash.h>

/* The conditions of x86-64 and AArch64 are numbered as in their encodings. These follow them. */
constexpr uint32_t CONDITION_BIT_CLEAR = 16;
constexpr uint32_t CONDITION_OTHER = 18;

constexpr int X86_RSP = 4;
constexpr uint32_t AARCH64_FP = 29;
constexpr uint32_t AARCH64_SP = 31;

static bool is_absolute_address(const struct bm_elf *file, uint64_t value)
{
	if (file->header.e_type == ET_EXEC)
		bm_vec_each(segment, &file->segments)
			if (value - segment->address <= segment->size)
				return true;
	return false;
}

static bool is_register_copy(ZydisMnemonic mnemonic)
{
	return mnemonic == ZYDIS_MNEMONIC_MOV || mnemonic == ZYDIS_MNEMONIC_MOVAPS ||
	       mnemonic == ZYDIS_MNEMONIC_MOVAPD || mnemonic == ZYDIS_MNEMONIC_MOVDQA ||
	       mnemonic == ZYDIS_MNEMONIC_VMOVAPS || mnemonic == ZYDIS_MNEMONIC_VMOVAPD ||
	       mnemonic == ZYDIS_MNEMONIC_VMOVDQA;
}

static void decode_x86_form(const struct bm_decoder *decoder, const struct bm_insn *insn, const uint8_t *code,
			    struct bm_x86_form *form)
{
	ZydisDecodedInstruction decoded;

	if (!ZYAN_SUCCESS(
		    ZydisDecoderDecodeInstruction(&decoder->zydis, nullptr, code, insn->size, &decoded))) {
		form->displacement_size = insn->operand && !insn->is_direct ? 4 : 0;
		return;
	}

	auto raw = &decoded.raw;
	bool has_modrm = raw->modrm.offset, has_constant = raw->imm[0].size;
	bool uses_memory = has_modrm && raw->modrm.mod != 3;
	bool is_jcc = (decoded.opcode & 0xf0) == (decoded.opcode_map ? 0x80 : 0x70);

	form->displacement_size = raw->disp.size / 8;
	form->condition = is_jcc ? decoded.opcode & 15 : CONDITION_OTHER;
	/* rbp is also a general register, so only its negative displacements count as stack offsets. */
	form->uses_stack = has_modrm && !raw->rex.B &&
			   (raw->modrm.rm == X86_RSP && (!uses_memory || raw->sib.base == X86_RSP));
	if (insn->kind != BM_INSN_OTHER || decoded.mnemonic == ZYDIS_MNEMONIC_PUSH ||
	    decoded.mnemonic == ZYDIS_MNEMONIC_POP || (form->uses_stack && !uses_memory) ||
	    (is_register_copy(decoded.mnemonic) && !has_constant && (!uses_memory || form->uses_stack)))
		return;
	uses_memory &= !form->uses_stack;
	/* Bit 1 of most opcodes tells a load from a store. */
	form->shape = (uint32_t)decoded.mnemonic << 8 | (decoded.operand_width == 8) << 3 |
		      (uses_memory && !has_constant ? decoded.opcode & 2 : 0) << 1 | uses_memory << 1 |
		      has_constant;
}

static uint64_t load_signed(const uint8_t *bytes, size_t size)
{
	if (size >= 8)
		return bm_load64(bytes);
	if (size >= 4)
		return (uint64_t)(int32_t)bm_load32(bytes);
	return size >= 2 ? (uint64_t)(int16_t)bm_load16(bytes) : size ? (uint64_t)(int8_t)*bytes : 0;
}

static struct bm_insn_features read_x86(struct bm_feature_reader *reader, const struct bm_insn *insn,
					const uint8_t *code)
{
	size_t opcode_size = insn->opcode_size ?: insn->size;
	uint64_t opcode = 1;

	if (opcode_size >= sizeof(opcode))
		opcode = XXH3_64bits(code, opcode_size);
	else
		for (size_t i = 0; i < opcode_size; i++)
			opcode = opcode << 8 | code[i];

	uint64_t hash = bm_hash_combine(0, opcode);
	struct bm_x86_form *form = &reader->forms[hash >> (64 - BM_FORM_CACHE_BITS)];

	if (form->opcode_hash != hash) {
		*form = (struct bm_x86_form){ hash, .condition = CONDITION_OTHER };
		decode_x86_form(reader->decoder, insn, code, form);
	}

	struct bm_insn_features features = { hash, form->shape, form->condition, .reference = insn->operand };

	if (insn->is_direct)
		return features;

	size_t displacement_size = MIN(form->displacement_size, insn->size - opcode_size);
	size_t constant_size = insn->size - opcode_size - displacement_size;
	uint64_t displacement = insn->operand ? 0 : load_signed(code + opcode_size, displacement_size);
	uint64_t constant = load_signed(code + opcode_size + displacement_size, constant_size);

	features.has_constant = constant_size && form->shape;
	if (displacement_size >= 4 && is_absolute_address(reader->file, displacement)) {
		features.reference = displacement;
		displacement = 0;
	}
	if (constant_size >= 4 && is_absolute_address(reader->file, constant)) {
		features.reference = constant;
		features.has_constant = false;
		constant = 0;
	}
	features.encoding = bm_hash_combine(hash + displacement, constant);
	features.constant = constant;
	features.displacement = form->uses_stack || (int64_t)displacement < -16 ? 0 : displacement;
	return features;
}

static uint32_t extract_bits(uint32_t word, unsigned shift, unsigned width)
{
	return word >> shift & ((1u << width) - 1);
}

static void read_aarch64_branch(uint32_t word, struct bm_insn_features *features)
{
	bool is_inverted = word >> 24 & 1;

	features->encoding = word & 0xfc000000;
	features->condition = CONDITION_OTHER;
	if ((word & 0xff000000) == 0x54000000) { /* b.cond */
		features->encoding = word & 0xff00001f;
		features->condition = word & 15;
	} else if ((word & 0x7e000000) == 0x34000000) { /* cbz and cbnz, as b.eq and b.ne */
		features->encoding = word & 0xff00001f;
		features->condition = is_inverted;
	} else if ((word & 0x7e000000) == 0x36000000) { /* tbz and tbnz */
		features->encoding = word & 0xfff8001f;
		features->condition = CONDITION_BIT_CLEAR | is_inverted;
		features->constant = word >> 31 << 5 | extract_bits(word, 19, 5);
		features->has_constant = true;
	}
}

/* Handles the 12-bit immediate of an add, load or store, which completes the address in a register that an
 * adrp has set. Returns false if the immediate is not part of an address. */
static bool read_page_offset(const struct bm_feature_reader *reader, uint32_t word, uint64_t offset,
			     struct bm_insn_features *features)
{
	uint64_t page = reader->pages[extract_bits(word, 5, 5)];

	if (page) {
		features->reference = page + offset;
		features->encoding = word & 0xffc003ff;
	}
	return page;
}

static void read_aarch64_access(const struct bm_feature_reader *reader, uint32_t word, uint64_t address,
				struct bm_insn_features *features)
{
	uint32_t base = extract_bits(word, 5, 5);

	if ((word & 0x3b000000) == 0x18000000) { /* literal */
		features->encoding = word & 0xff00001f;
		features->shape = word & 0xff000000;
		features->reference = address + (uint64_t)((int32_t)(word << 8) >> 13) * 4;
		return;
	}
	if (base == AARCH64_SP || base == AARCH64_FP)
		return;
	if ((word & 0x3b000000) == 0x39000000) { /* unsigned offset */
		bool is_quadword = (word & 0x04800000) == 0x04800000;
		uint64_t offset = (uint64_t)extract_bits(word, 10, 12) << (is_quadword ? 4 : word >> 30);

		features->shape = word & 0xffc00000;
		features->displacement = read_page_offset(reader, word, offset, features) ? 0 : offset;
	} else if ((word & 0x3a000000) == 0x28000000) { /* pair */
		features->shape = word & 0xffc00000;
		features->displacement = (uint64_t)extract_bits(word, 15, 7) << (2 + (word >> 31));
	} else {
		features->shape = word & 0xffe00c00;
		features->displacement = (word & 0x3b200000) == 0x38000000 ? extract_bits(word, 12, 9) : 0;
	}
}

static void read_aarch64_immediate(const struct bm_feature_reader *reader, uint32_t word,
				   struct bm_insn_features *features)
{
	uint32_t source = extract_bits(word, 5, 5);

	if ((word & 0x1f000000) == 0x10000000) { /* adr and adrp */
		features->encoding = word & 0x9f00001f;
		return;
	}
	features->shape = word & 0x7f800000;
	features->has_constant = true;
	features->constant = extract_bits(word, 10, 13);
	if ((word & 0x1f800000) == 0x12800000) { /* movz, movn and movk */
		features->constant = extract_bits(word, 5, 18);
	} else if ((word & 0x1f800000) == 0x11000000) { /* add and sub */
		if (source == AARCH64_SP || source == AARCH64_FP ||
		    (word >> 22 == 0x244 && read_page_offset(reader, word, features->constant, features)))
			features->shape = features->has_constant = false;
	}
}

static struct bm_insn_features read_aarch64(struct bm_feature_reader *reader, const struct bm_insn *insn,
					    uint32_t word, uint64_t address)
{
	bool is_adrp = (word & 0x9f000000) == 0x90000000, writes_register = false;
	struct bm_insn_features features = { .encoding = word, .reference = is_adrp ? 0 : insn->operand };

	if (insn->is_direct) {
		read_aarch64_branch(word, &features);
	} else if ((word & 0x0a000000) == 0x08000000) {
		read_aarch64_access(reader, word, address, &features);
		writes_register = word & 0x00c00000 && !(word & 0x04000000);
	} else if ((word & 0x1c000000) == 0x10000000) {
		read_aarch64_immediate(reader, word, &features);
		writes_register = true;
	} else if ((word & 0x0e000000) ==
		   0x0a000000) { /* data processing on registers; orr from zero is a copy */
		features.shape = (word & 0x7fe0ffe0) == 0x2a0003e0 ? 0 : word & 0x7fe00000;
		writes_register = true;
	} else if (insn->kind == BM_INSN_OTHER) {
		features.shape = word & 0xffe0fc00;
	}
	if (writes_register)
		reader->pages[word & 31] = is_adrp ? insn->operand : 0;
	return features;
}

struct bm_insn_features bm_insn_read_features(struct bm_feature_reader *reader, const struct bm_insn *insn,
					      const uint8_t *code, uint64_t address)
{
	return reader->decoder->is_x86 ? read_x86(reader, insn, code)
				       : read_aarch64(reader, insn, bm_load32(code), address);
}
