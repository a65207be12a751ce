#include "exporter/optimize/label_references.h"

#include "common/error.h"
#include "common/string_builder.h"
#include "exporter/elf/functions.h"

#include <ctype.h>

constexpr size_t OPERAND_SIZE = 4;
constexpr uint8_t OPCODE_LEA = 0x8d;
constexpr uint8_t MODRM_ADDRESSING_MASK = 0xc7;
constexpr uint8_t MODRM_RIP_RELATIVE = 0x05;

static bool is_label(const struct bm_function *function, uint64_t address)
{
	return function->start < address && address < function->end;
}

/* Returns whether the 32 bits at offset, which is at least 2, would refer to a label as an operand. */
static bool is_label_operand(const struct bm_elf *file, const struct bm_function *function,
			     const uint8_t *code, size_t offset)
{
	int64_t operand = (int32_t)bm_load32(code + offset);

	if (code[offset - 2] == OPCODE_LEA &&
	    (code[offset - 1] & MODRM_ADDRESSING_MASK) == MODRM_RIP_RELATIVE)
		return is_label(function, function->start + offset + OPERAND_SIZE + (uint64_t)operand);
	return file->header.e_type == ET_EXEC && is_label(function, (uint64_t)operand);
}

/* Searches the bytes instead of decoding them, which is far faster. A false match costs only the function's
 * optimization. */
static bool references_label(const struct bm_elf *file, const struct bm_function *function)
{
	struct bm_cursor code = bm_elf_get_bytes(file, function->start, function->end - function->start);

	for (size_t offset = 2; offset + OPERAND_SIZE <= code.remaining; offset++)
		if (is_label_operand(file, function, code.pos, offset))
			return true;
	return false;
}

/* Appends a regular expression for name, with the suffix that BOLT gives to local symbols. */
static bool append_pattern(struct bm_string_builder *option, const char *name)
{
	const char *separator = option->length ? "," : "-skip-funcs=";
	size_t start = option->length + strlen(separator), length = strlen(name);

	if (!bm_string_append(option, "%s%s(/.*)?", separator, name))
		return false;
	for (char *c = option->text + start; c < option->text + start + length; c++)
		if (!isalnum((unsigned char)*c) && *c != '_')
			*c = '.';
	return true;
}

int bm_bolt_make_skip_option(const struct bm_elf *file, const struct bm_logger *logger,
			     struct bm_string_builder *option, struct bm_error *err)
{
	bm_functions functions = {};
	const char *first_name = nullptr;
	size_t skipped_count = 0;
	int rc = file->header.e_machine == EM_X86_64 ? bm_functions_read(file, &functions, err) : 0;

	bm_vec_each(function, &functions) {
		if (rc || function->is_stub || !references_label(file, function))
			continue;
		first_name = first_name ?: function->name;
		skipped_count++;
		if (!append_pattern(option, function->name))
			rc = bm_fail_memory(err);
	}
	if (!rc && skipped_count)
		bm_warn(logger,
			"%s: functions that take the address of a label stay unoptimized, because BOLT can break their computed jumps: %s (1 of %zu)",
			file->path, first_name, skipped_count);
	bm_functions_free(&functions);
	return rc;
}
