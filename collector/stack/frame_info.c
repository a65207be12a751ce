#include "collector/stack/frame_info.h"

#include "common/util.h"

#include <dwarf.h>

constexpr size_t ENTRY_SIZE_MAX = BM_MIB; /* bounds the time of a lookup */
constexpr size_t AUGMENTATION_SIZE_MAX = 8;
constexpr size_t REMEMBERED_ROWS_MAX = 8;
constexpr uint64_t DATA_ALIGNMENT = -(uint64_t)8;
constexpr uint64_t OTHER_LOCATION = 1; /* a saved offset: the register is not at an offset from the CFA */

enum dwarf_register {
	DWARF_RAX = 0,
	DWARF_RBP = 6,
	DWARF_RSP = 7,
	DWARF_RETURN_ADDRESS = 16,
	/* Values of cfa_register for a CFA that an expression gives. */
	CFA_REALIGNED,
	CFA_UNKNOWN,
};

/* An FDE, with the parts of its CIE. */
struct frame_description {
	uint64_t start, size;
	struct bm_cursor initial_instructions, instructions;
	bool is_signal_frame;
};

/* Offsets are two's complement numbers. */
struct frame_row {
	uint64_t cfa_register, cfa_offset;
	/* From the CFA to each saved register, or 0 if it is unchanged. The last item is for all later
	 * registers. */
	uint64_t saved_offsets[DWARF_RETURN_ADDRESS + 2];
};

struct frame_machine {
	uint64_t address; /* from which row applies */
	struct frame_row row, initial_row, remembered_rows[REMEMBERED_ROWS_MAX];
	size_t remembered_count;
};

/* Reads size bytes of cursor. If there are fewer, both cursors have overrun set. */
static struct bm_cursor read_block(struct bm_cursor *cursor, uint64_t size)
{
	const uint8_t *bytes = bm_cursor_read_array(cursor, size, 1);

	return (struct bm_cursor){ bytes, bytes ? size : 0, cursor->overrun };
}

/* Returns the bytes after the length field of the entry at offset. */
static struct bm_cursor get_entry(struct bm_cursor section, uint64_t offset)
{
	read_block(&section, offset);
	return read_block(&section, bm_cursor_read_u32(&section));
}

/* Reads the CIE at offset into description. Returns the size of an address in its FDEs, or 0 if the CIE is
 * damaged or unlike those of x86-64 compilers. */
static size_t read_cie(struct bm_cursor section, uint64_t offset, struct frame_description *description)
{
	struct bm_cursor cie = get_entry(section, offset);
	char augmentation[AUGMENTATION_SIZE_MAX + 1] = "";
	bool is_valid = !bm_cursor_read_u32(&cie) && bm_cursor_read_u8(&cie) <= 3;

	for (size_t i = 0; i < AUGMENTATION_SIZE_MAX && (augmentation[i] = (char)bm_cursor_read_u8(&cie));)
		i++;
	description->is_signal_frame = bm_ends_with(augmentation, "RS");
	is_valid = is_valid && augmentation[0] == 'z' &&
		   (description->is_signal_frame || bm_ends_with(augmentation, "R")) &&
		   bm_cursor_read_uleb128(&cie) == 1 &&
		   (uint64_t)bm_cursor_read_sleb128(&cie) == DATA_ALIGNMENT &&
		   bm_cursor_read_u8(&cie) == DWARF_RETURN_ADDRESS;

	struct bm_cursor data = read_block(&cie, bm_cursor_read_uleb128(&cie));

	description->initial_instructions = cie;
	if (!is_valid || cie.overrun || !data.remaining || cie.remaining > ENTRY_SIZE_MAX)
		return 0;

	uint8_t encoding = data.pos[data.remaining - 1]; /* the data of the letter R */

	return encoding == (DW_EH_PE_pcrel | DW_EH_PE_sdata4)	? 4
	       : encoding == (DW_EH_PE_pcrel | DW_EH_PE_sdata8) ? 8
								: 0;
}

/* Returns false unless the entry at offset is a supported FDE. */
static bool read_fde(const struct bm_frame_info *info, size_t offset, struct frame_description *description)
{
	struct bm_cursor fde = get_entry(info->section, offset);
	uint32_t cie_distance = bm_cursor_read_u32(&fde);
	size_t address_size =
		cie_distance ? read_cie(info->section, offset + 4 - cie_distance, description) : 0;
	uint64_t distance = bm_cursor_read_uint(&fde, address_size);

	description->start = info->section_address + offset + 8 +
			     (address_size == 4 ? (uint64_t)(int32_t)distance : distance);
	description->size = bm_cursor_read_uint(&fde, address_size);
	read_block(&fde, bm_cursor_read_uleb128(&fde));
	description->instructions = fde;
	return description->size && !fde.overrun && fde.remaining <= ENTRY_SIZE_MAX;
}

static int compare_by_start(const void *left, const void *right)
{
	const struct bm_frame_position *a = left, *b = right;

	return bm_compare_u64(a->start, b->start);
}

void bm_frame_info_init(struct bm_frame_info *info, struct bm_cursor section, uint64_t section_address)
{
	struct frame_description description;

	info->section = section;
	info->section_address = section_address;
	for (size_t offset = 0; offset < section.remaining;
	     offset += 4 + get_entry(section, offset).remaining) {
		if (get_entry(section, offset).overrun)
			break;
		if (read_fde(info, offset, &description) &&
		    !bm_vec_push(&info->positions, (struct bm_frame_position){ description.start, offset })) {
			bm_frame_info_free(info);
			return;
		}
	}
	bm_vec_sort(&info->positions, compare_by_start);
}

void bm_frame_info_free(struct bm_frame_info *info)
{
	bm_vec_free(&info->positions);
}

/* Runs an instruction that has the register with this number as its first operand. Returns false if opcode is
 * unknown. */
static bool run_register_instruction(struct frame_machine *machine, uint8_t opcode, uint64_t number,
				     struct bm_cursor *operands)
{
	size_t index = MIN(number, DWARF_RETURN_ADDRESS + 1);
	uint64_t *saved_offset = &machine->row.saved_offsets[index];

	switch (opcode) {
	case DW_CFA_offset_extended:
		*saved_offset = bm_cursor_read_uleb128(operands) * DATA_ALIGNMENT ?: OTHER_LOCATION;
		return true;
	case DW_CFA_offset_extended_sf:
		*saved_offset = (uint64_t)bm_cursor_read_sleb128(operands) * DATA_ALIGNMENT ?: OTHER_LOCATION;
		return true;
	case DW_CFA_restore_extended:
		*saved_offset = machine->initial_row.saved_offsets[index];
		return true;
	case DW_CFA_same_value:
		*saved_offset = 0;
		return true;
	case DW_CFA_def_cfa:
		machine->row.cfa_offset = bm_cursor_read_uleb128(operands);
		[[fallthrough]];
	case DW_CFA_def_cfa_register:
		machine->row.cfa_register = number == DWARF_RSP || number == DWARF_RBP ? number : CFA_UNKNOWN;
		return true;
	case DW_CFA_expression:
	case DW_CFA_val_expression:
		read_block(operands, bm_cursor_read_uleb128(operands));
		break;
	case DW_CFA_register:
	case DW_CFA_val_offset:
	case DW_CFA_val_offset_sf:
		bm_cursor_read_uleb128(operands);
		break;
	case DW_CFA_undefined:
		break;
	default:
		return false;
	}
	*saved_offset = OTHER_LOCATION;
	return true;
}

/* Returns whether expression loads the CFA from an offset from RBP, where GCC keeps it in a realigned frame.
 */
static bool is_realigned_cfa(struct bm_cursor expression)
{
	bool is_relative_to_rbp = bm_cursor_read_u8(&expression) == DW_OP_breg0 + DWARF_RBP;

	bm_cursor_read_sleb128(&expression);
	return is_relative_to_rbp && bm_cursor_read_u8(&expression) == DW_OP_deref && !expression.remaining;
}

/* Runs the next instruction. Returns false if it is invalid or unsupported. */
static bool run_instruction(struct frame_machine *machine, struct bm_cursor *instructions)
{
	uint8_t opcode = bm_cursor_read_u8(instructions), operand = opcode & 0x3f;

	switch (opcode & 0xc0 ?: opcode) {
	case DW_CFA_nop:
		return true;
	case DW_CFA_advance_loc:
		machine->address += operand;
		return true;
	case DW_CFA_advance_loc1:
	case DW_CFA_advance_loc2:
	case DW_CFA_advance_loc4:
		machine->address += bm_cursor_read_uint(instructions, 1u << (opcode - DW_CFA_advance_loc1));
		return true;
	case DW_CFA_offset:
		return run_register_instruction(machine, DW_CFA_offset_extended, operand, instructions);
	case DW_CFA_restore:
		return run_register_instruction(machine, DW_CFA_restore_extended, operand, instructions);
	case DW_CFA_def_cfa_offset:
		machine->row.cfa_offset = bm_cursor_read_uleb128(instructions);
		return true;
	case DW_CFA_def_cfa_expression:
		machine->row.cfa_register =
			is_realigned_cfa(read_block(instructions, bm_cursor_read_uleb128(instructions)))
				? CFA_REALIGNED
				: CFA_UNKNOWN;
		return true;
	case DW_CFA_remember_state:
		if (machine->remembered_count == REMEMBERED_ROWS_MAX)
			return false;
		machine->remembered_rows[machine->remembered_count++] = machine->row;
		return true;
	case DW_CFA_restore_state:
		if (!machine->remembered_count)
			return false;
		machine->row = machine->remembered_rows[--machine->remembered_count];
		return true;
	case DW_CFA_GNU_args_size:
		bm_cursor_read_uleb128(instructions);
		return true;
	default:
		return run_register_instruction(machine, opcode, bm_cursor_read_uleb128(instructions),
						instructions);
	}
}

/* Runs instructions until machine->row is that of address. Returns false if one is invalid or unsupported. */
static bool run_instructions(struct frame_machine *machine, struct bm_cursor instructions, uint64_t address)
{
	while (instructions.remaining && machine->address <= address)
		if (!run_instruction(machine, &instructions) || instructions.overrun)
			return false;
	return true;
}

static struct bm_unwind_rule convert_row(const struct frame_row *row)
{
	int64_t saved_offset = (int64_t)row->saved_offsets[DWARF_RBP];
	/* Only the exception unwinder saves RAX. Its callees overwrite its saved registers and its return
	 * address with those of the handler. */
	bool is_unwinder = row->saved_offsets[DWARF_RAX];

	if (row->saved_offsets[DWARF_RETURN_ADDRESS] != DATA_ALIGNMENT || is_unwinder ||
	    row->cfa_register == CFA_UNKNOWN)
		return (struct bm_unwind_rule){};
	if (row->cfa_register == CFA_REALIGNED)
		return (struct bm_unwind_rule){ 16, -16, .base = BM_BASE_REALIGNED };
	if (row->cfa_offset < 8 || row->cfa_offset > INT32_MAX || saved_offset < INT16_MIN ||
	    saved_offset > 0)
		return (struct bm_unwind_rule){};
	return (struct bm_unwind_rule){ (int32_t)row->cfa_offset, (int16_t)saved_offset,
					.base = row->cfa_register == DWARF_RSP ? BM_BASE_STACK_POINTER
									       : BM_BASE_FRAME_POINTER };
}

bool bm_frame_info_find_rule(const struct bm_frame_info *info, uint64_t address, struct bm_unwind_rule *rule)
{
	size_t count = bm_vec_rank(&info->positions, start, address + 1);
	struct frame_description description = {};

	if (!count || !read_fde(info, info->positions.items[count - 1].offset, &description) ||
	    address - description.start >= description.size)
		return false;

	struct frame_machine machine = { .address = description.start, .row.cfa_register = CFA_UNKNOWN };
	bool is_valid = !description.is_signal_frame &&
			run_instructions(&machine, description.initial_instructions, address);

	machine.initial_row = machine.row;
	*rule = is_valid && run_instructions(&machine, description.instructions, address)
			? convert_row(&machine.row)
			: (struct bm_unwind_rule){ .is_return_address = description.is_signal_frame };
	return true;
}
