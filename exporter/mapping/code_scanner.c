#include "exporter/mapping/code_scanner.h"

#include <ctype.h>
#include <xxhash.h>

constexpr size_t STRING_LENGTH_MIN = 2;
constexpr size_t STRING_LENGTH_MAX = 48;
constexpr size_t TOKENS_PER_INSN_MAX = 8;

void bm_code_scanner_init(struct bm_code_scanner *scanner, const struct bm_build *build)
{
	memset(scanner, 0, sizeof(*scanner));
	scanner->build = build;
	scanner->features.decoder = &build->disasm.decoder;
	scanner->features.file = build->disasm.file;
}

/* scan->tokens must have capacity for the token. */
static void add_token(struct bm_scan *scan, enum bm_token_kind kind, uint64_t value)
{
	uint32_t token = bm_make_token(kind, value);

	scan->tokens->items[scan->tokens->count++] = token;
	scan->shapes += kind == BM_TOKEN_SHAPE ? token : 0;
	scan->content += kind == BM_TOKEN_LINE ? 0 : token;
}

static void add_function_tokens(struct bm_scan *scan, const struct bm_fragment *function)
{
	if (function->pair != BM_NO_INDEX)
		add_token(scan, BM_TOKEN_CALLEE, function->pair);
	if (function->base_name && function->pair == BM_NO_INDEX)
		add_token(scan, BM_TOKEN_CALLEE_NAME, function->short_name);
	if (function->base_name && function->pair != BM_NO_INDEX && !function->short_name)
		add_token(scan, BM_TOKEN_CALLEE_NAME, function->base_name);
}

/* Returns a hash of the name of the object at address or else of the string there; 0 if there is neither. */
static uint64_t hash_data(const struct bm_build *build, uint64_t address)
{
	const bm_symbols *symbols = build->disasm.symbols;
	size_t rank = bm_vec_rank(symbols, address, address + 1), length = 0;
	const struct bm_symbol *symbol = rank ? &symbols->items[rank - 1] : nullptr;

	/* Compilers number their own symbols, and the static variables of functions, after a dot. */
	if (symbol && address - symbol->address < symbol->size && *symbol->name != '.')
		return XXH3_64bits(symbol->name, strcspn(symbol->name, "."));

	struct bm_cursor bytes = bm_elf_get_bytes(build->disasm.file, address, STRING_LENGTH_MAX);

	while (length < bytes.remaining && (isprint(bytes.pos[length]) || bytes.pos[length] == '\n'))
		length++;
	if (length < STRING_LENGTH_MIN || (length < bytes.remaining && bytes.pos[length]))
		return 0;
	return XXH3_64bits(bytes.pos, length);
}

static void add_operand_tokens(const struct bm_build *build, const struct bm_insn *insn,
			       const struct bm_insn_features *features, struct bm_scan *scan)
{
	if (features->shape)
		add_token(scan, BM_TOKEN_SHAPE, features->shape);
	if (features->has_constant)
		add_token(scan, BM_TOKEN_CONSTANT, features->constant);
	if (features->displacement)
		add_token(scan, BM_TOKEN_DISPLACEMENT, features->displacement);
	if (!features->reference || insn->is_direct)
		return;

	uint32_t function = bm_build_find_function(build, features->reference);
	uint64_t data = function == BM_NO_INDEX ? hash_data(build, features->reference) : 0;

	if (function != BM_NO_INDEX && bm_build_get_fragment(build, function)->start == features->reference)
		scan->referenced = function + 1;
	if (data)
		add_token(scan, BM_TOKEN_DATA, data);
	else if (function != BM_NO_INDEX)
		add_function_tokens(scan, &build->fragments[function]);
}

/* *line is the index in lines of a row that does not start after address. */
static void add_line_token(const struct bm_rows *lines, size_t *line, uint64_t address,
			   const struct bm_insn *insn, const struct bm_insn_features *features,
			   struct bm_scan *scan)
{
	while (*line < lines->count && lines->items[*line].position.end <= address)
		++*line;
	/* The shape tells this line from a neighbor that an edit has shifted to its offset. */
	if (*line < lines->count && lines->items[*line].position.start <= address &&
	    (features->shape || insn->kind == BM_INSN_CALL || insn->kind == BM_INSN_CONDITIONAL))
		add_token(scan, BM_TOKEN_LINE,
			  lines->items[*line].position.line ^ (uint64_t)(features->shape + insn->kind) << 32);
}

/* Handles a direct call or jump from the fragment at index. */
static bool add_branch(const struct bm_build *build, uint32_t index, const struct bm_insn *insn,
		       struct bm_scan *scan)
{
	bool is_local = bm_function_contains(bm_build_get_fragment(build, index), insn->operand);
	uint32_t target = is_local ? index : bm_build_find_fragment(build, insn->operand);

	if (target == BM_NO_INDEX)
		return true;

	const struct bm_fragment *fragment = &build->fragments[target];

	scan->encoding = bm_hash_combine(
		scan->encoding, (uint64_t)fragment->ordinal << 32 ^
					(insn->operand - bm_build_get_fragment(build, target)->start));
	if (fragment->function == build->fragments[index].function && insn->kind != BM_INSN_CALL)
		return true;
	if (scan->tokens)
		add_function_tokens(scan, &build->fragments[fragment->function]);
	return !scan->callees || bm_vec_push(scan->callees, fragment->function);
}

bool bm_code_scanner_run(struct bm_code_scanner *scanner, uint32_t index, uint64_t start, uint64_t end,
			 struct bm_scan *scan)
{
	const struct bm_build *build = scanner->build;
	const struct bm_function *fragment = bm_build_get_fragment(build, index);
	const uint8_t *flags = bm_disasm_get_flags(&build->disasm, fragment, start);
	struct bm_cursor code = bm_elf_get_bytes(build->disasm.file, start, fragment->end - start);
	size_t line = scan->tokens ? bm_vec_rank(&build->lines, position.end, start + 1) : 0;

	if (start == fragment->start)
		memset(scanner->features.pages, 0, sizeof(scanner->features.pages));
	for (uint64_t offset = 0; offset < end - start;) {
		struct bm_insn insn;

		if (!(flags[offset] & BM_BYTE_INSN) ||
		    (scan->skips_plain_insns && (flags[offset] & BM_BYTE_KIND_MASK) != BM_INSN_CALL &&
		     !(flags[offset] & BM_BYTE_EXIT)) ||
		    !bm_insn_decode(&build->disasm.decoder, code.pos + offset, code.remaining - offset,
				    start + offset, &insn)) {
			offset++;
			continue;
		}
		if (scan->tokens && !bm_vec_reserve(scan->tokens, TOKENS_PER_INSN_MAX))
			return false;

		struct bm_insn_features features =
			bm_insn_read_features(&scanner->features, &insn, code.pos + offset, start + offset);

		scan->encoding = bm_hash_combine(scan->encoding, features.encoding);
		scan->condition = features.condition;
		if (insn.is_direct && !add_branch(build, index, &insn, scan))
			return false;
		if (scan->tokens) {
			add_operand_tokens(build, &insn, &features, scan);
			add_line_token(&build->lines, &line, start + offset, &insn, &features, scan);
		}
		offset += insn.size;
	}
	return true;
}
