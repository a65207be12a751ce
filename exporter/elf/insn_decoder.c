#include "exporter/elf/insn_decoder.h"

#include "common/util.h"
#include "exporter/elf/x86_extensions.h"

#include <stdatomic.h>

/* The opcode bytes of an x86-64 instruction are all bytes before its displacement and immediates. They
 * determine its descriptor: the length, the kind and the operand encoding. A program has few distinct opcode
 * byte sequences, so Zydis decodes each once and a trie caches the descriptors. */
enum x86_operand_encoding {
	OPERAND_NONE,
	OPERAND_TARGET_8,
	OPERAND_TARGET_32,
	OPERAND_READ,	 /* RIP-relative memory access */
	OPERAND_ADDRESS, /* RIP-relative lea */
	OPERAND_TABLE,	 /* absolute address of a jump table */
};

constexpr unsigned NODE_COUNT_MAX = 1 << 13;
/* A trie edge is 0 (absent), a node index, or a descriptor with this bit set. */
constexpr unsigned DESCRIPTOR_FLAG = 1 << 15;
constexpr unsigned KIND_SHIFT = 4;
constexpr unsigned OPERAND_SHIFT = 8;
constexpr unsigned FIELD_MASK = 15;

/* Nodes start zeroed and each edge is written once, so readers need no memory ordering. */
struct bm_decode_cache {
	atomic_uint last_node;
	_Atomic uint16_t edges[NODE_COUNT_MAX][256];
};

bool bm_decoder_init(struct bm_decoder *decoder, const struct bm_elf *file)
{
	*decoder = (struct bm_decoder){ .is_x86 = file->header.e_machine == EM_X86_64 };
	ZydisDecoderInit(&decoder->zydis, ZYDIS_MACHINE_MODE_LONG_64, ZYDIS_STACK_WIDTH_64);
	ZydisDecoderEnableMode(&decoder->zydis, ZYDIS_DECODER_MODE_MINIMAL, ZYAN_TRUE);
	return decoder->is_x86 || file->header.e_machine == EM_AARCH64;
}

bool bm_decoder_enable_cache(struct bm_decoder *decoder)
{
	return !decoder->is_x86 || (decoder->cache = calloc(1, sizeof(*decoder->cache)));
}

void bm_decoder_free(struct bm_decoder *decoder)
{
	free(decoder->cache);
	decoder->cache = nullptr;
}

static enum bm_insn_kind get_x86_kind(const ZydisDecodedInstruction *decoded)
{
	switch (decoded->mnemonic) {
	case ZYDIS_MNEMONIC_NOP:
		return BM_INSN_NOP;
	case ZYDIS_MNEMONIC_CALL:
		return BM_INSN_CALL;
	case ZYDIS_MNEMONIC_JMP:
		return BM_INSN_JUMP;
	case ZYDIS_MNEMONIC_RET:
		return BM_INSN_RETURN;
	case ZYDIS_MNEMONIC_UD2:
	case ZYDIS_MNEMONIC_HLT:
		return BM_INSN_TRAP;
	default:
		return decoded->raw.imm[0].is_relative ? BM_INSN_CONDITIONAL : BM_INSN_OTHER;
	}
}

static enum x86_operand_encoding get_x86_operand(const ZydisDecodedInstruction *decoded)
{
	/* Without a base register, the displacement is RIP-relative or absolute. */
	bool has_no_base = decoded->raw.disp.size == 32 && decoded->raw.modrm.mod == 0;
	uint8_t size = decoded->raw.imm[0].size;

	/* Only xbegin can have a 16-bit offset, which is unusable. */
	if (decoded->raw.imm[0].is_relative)
		return size == 8 ? OPERAND_TARGET_8 : size == 32 ? OPERAND_TARGET_32 : OPERAND_NONE;
	if (has_no_base && decoded->raw.modrm.rm == 5)
		return decoded->mnemonic == ZYDIS_MNEMONIC_LEA ? OPERAND_ADDRESS : OPERAND_READ;
	bool is_table = has_no_base && decoded->mnemonic == ZYDIS_MNEMONIC_JMP && decoded->raw.sib.scale == 3;

	return is_table ? OPERAND_TABLE : OPERAND_NONE;
}

static void insert_descriptor(struct bm_decode_cache *cache, const uint8_t *opcode, size_t size,
			      uint16_t descriptor)
{
	uint16_t node = 0;

	for (size_t i = 0; i + 1 < size; i++) {
		_Atomic uint16_t *edge = &cache->edges[node][opcode[i]];

		if (!(node = *edge)) {
			unsigned new_node =
				cache->last_node < NODE_COUNT_MAX ? ++cache->last_node : NODE_COUNT_MAX;

			if (new_node >= NODE_COUNT_MAX)
				return;
			/* Write first: reading an untouched page and then writing it causes two page
			 * faults. */
			cache->edges[new_node][0] = 0;
			if (atomic_compare_exchange_strong(edge, &node, (uint16_t)new_node))
				node = (uint16_t)new_node;
		}
		if (node & DESCRIPTOR_FLAG)
			return;
	}
	cache->edges[node][opcode[size - 1]] = descriptor;
}

/* Returns the cached descriptor for code and sets *opcode_size, or returns 0 on a cache miss. */
static uint16_t find_descriptor(const struct bm_decode_cache *cache, const uint8_t *code, size_t size,
				size_t *opcode_size)
{
	uint16_t edge = 0;

	for (*opcode_size = 0; *opcode_size < size;) {
		edge = atomic_load_explicit(&cache->edges[edge][code[(*opcode_size)++]],
					    memory_order_relaxed);
		if (!edge || edge & DESCRIPTOR_FLAG)
			return edge;
	}
	return 0;
}

/* Returns and caches the descriptor for code and sets *opcode_size, or returns 0 if Zydis rejects code. */
static uint16_t decode_with_zydis(const struct bm_decoder *decoder, const uint8_t *code, size_t size,
				  size_t *opcode_size)
{
	ZydisDecodedInstruction decoded;

	if (!ZYAN_SUCCESS(ZydisDecoderDecodeInstruction(&decoder->zydis, nullptr, code, size, &decoded)))
		return 0;

	uint16_t descriptor = (uint16_t)(DESCRIPTOR_FLAG | get_x86_operand(&decoded) << OPERAND_SHIFT |
					 get_x86_kind(&decoded) << KIND_SHIFT | decoded.length);

	*opcode_size = decoded.raw.disp.size	 ? decoded.raw.disp.offset
		       : decoded.raw.imm[0].size ? decoded.raw.imm[0].offset
						 : decoded.length;
	/* 3DNow! has its opcode at the end. */
	if (decoder->cache && decoded.encoding != ZYDIS_INSTRUCTION_ENCODING_3DNOW)
		insert_descriptor(decoder->cache, code, *opcode_size, descriptor);
	return descriptor;
}

/* Returns the descriptor for an instruction that Zydis rejected and sets *opcode_size, or returns 0. */
static uint16_t decode_extension(const struct bm_decoder *decoder, const uint8_t *code, size_t size,
				 size_t *opcode_size)
{
	uint8_t legacy[BM_X86_INSN_MAX];
	size_t size_difference, legacy_size = bm_x86_strip_rex2(code, size, legacy, &size_difference);

	if (legacy_size) {
		uint16_t descriptor = decode_with_zydis(decoder, legacy, legacy_size, opcode_size);

		*opcode_size += size_difference;
		return descriptor ? (uint16_t)(descriptor + size_difference) : 0;
	}

	size_t length = bm_x86_get_non_branch_length(code, size);

	*opcode_size = 0;
	return length ? (uint16_t)(DESCRIPTOR_FLAG | BM_INSN_OTHER << KIND_SHIFT | length) : 0;
}

static bool decode_x86(const struct bm_decoder *decoder, const uint8_t *code, size_t size, uint64_t address,
		       struct bm_insn *insn)
{
	size_t opcode_size = 0;
	uint16_t descriptor = decoder->cache ? find_descriptor(decoder->cache, code, size, &opcode_size) : 0;

	if (!descriptor)
		descriptor = decode_with_zydis(decoder, code, size, &opcode_size);
	if (!descriptor || (descriptor & FIELD_MASK) > size)
		descriptor = decode_extension(decoder, code, size, &opcode_size);
	if (!descriptor)
		return false;

	enum x86_operand_encoding operand = descriptor >> OPERAND_SHIFT & FIELD_MASK;

	*insn = (struct bm_insn){ .kind = descriptor >> KIND_SHIFT & FIELD_MASK,
				  .size = descriptor & FIELD_MASK,
				  .opcode_size = (uint8_t)opcode_size,
				  .is_direct = operand == OPERAND_TARGET_8 || operand == OPERAND_TARGET_32,
				  .takes_address = operand == OPERAND_ADDRESS,
				  .is_indexed = operand == OPERAND_TABLE };
	if (operand != OPERAND_NONE)
		insn->operand =
			(insn->is_indexed ? 0 : address + insn->size) +
			(uint64_t)(operand == OPERAND_TARGET_8 ? (int8_t)code[opcode_size]
							       : (int32_t)bm_load32(code + opcode_size));
	return true;
}

/* If width is not 0, the width bits from bit shift are a signed offset in instructions. */
static const struct {
	uint32_t mask, value;
	uint8_t kind, shift, width;
} aarch64_patterns[] = {
	{ 0xfc000000, 0x14000000, BM_INSN_JUMP, 0, 26 },	/* b */
	{ 0xfc000000, 0x94000000, BM_INSN_CALL, 0, 26 },	/* bl */
	{ 0xff000000, 0x54000000, BM_INSN_CONDITIONAL, 5, 19 }, /* b.cond, bc.cond */
	{ 0x7e000000, 0x34000000, BM_INSN_CONDITIONAL, 5, 19 }, /* cbz, cbnz */
	{ 0x7e000000, 0x36000000, BM_INSN_CONDITIONAL, 5, 14 }, /* tbz, tbnz */
	{ 0x7e000000, 0x74000000, BM_INSN_CONDITIONAL, 5, 9 },	/* cb<cond> */
	{ 0xfee00000, 0xd6000000, BM_INSN_JUMP, 0, 0 },		/* br, bra* */
	{ 0xfee00000, 0xd6200000, BM_INSN_CALL, 0, 0 },		/* blr, blra* */
	{ 0xffe00000, 0xd6400000, BM_INSN_RETURN, 0, 0 },	/* ret, reta* */
	{ 0xffe0001f, 0xd4200000, BM_INSN_TRAP, 0, 0 },		/* brk */
	{ 0xffffffff, 0xd503201f, BM_INSN_NOP, 0, 0 },
};

static uint64_t extract_signed_field(uint32_t word, unsigned shift, unsigned width)
{
	return (uint64_t)((int64_t)((uint64_t)word << (64 - shift - width)) >> (64 - width));
}

static struct bm_insn decode_aarch64(uint32_t word, uint64_t address)
{
	struct bm_insn insn = { .kind = BM_INSN_OTHER, .size = 4 };

	if ((word & 0x1f000000) == 0x10000000) { /* adr and adrp */
		uint64_t distance = extract_signed_field(word, 5, 19) << 2 | (word >> 29 & 3);

		insn.takes_address = !(word >> 31);
		insn.operand = word >> 31 ? ((address >> 12) + distance) << 12 : address + distance;
	}
	/* All patterns are in the encoding group of branch and system instructions. */
	for (size_t i = 0; (word & 0x1c000000) == 0x14000000 && i < BM_COUNT(aarch64_patterns); i++) {
		if ((word & aarch64_patterns[i].mask) != aarch64_patterns[i].value)
			continue;
		insn.kind = aarch64_patterns[i].kind;
		insn.is_direct = aarch64_patterns[i].width;
		if (insn.is_direct)
			insn.operand = address + 4 * extract_signed_field(word, aarch64_patterns[i].shift,
									  aarch64_patterns[i].width);
		break;
	}
	return insn;
}

bool bm_insn_decode(const struct bm_decoder *decoder, const uint8_t *code, size_t size, uint64_t address,
		    struct bm_insn *insn)
{
	if (decoder->is_x86)
		return decode_x86(decoder, code, size, address, insn);
	if (size >= 4)
		*insn = decode_aarch64(bm_load32(code), address);
	return size >= 4;
}

bool bm_insn_decode_at(const struct bm_decoder *decoder, const struct bm_elf *file, uint64_t address,
		       struct bm_insn *insn)
{
	struct bm_cursor code = bm_elf_get_bytes(file, address, BM_X86_INSN_MAX);

	return code.remaining && bm_insn_decode(decoder, code.pos, code.remaining, address, insn);
}
