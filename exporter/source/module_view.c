#include "exporter/source/module_view.h"

/* It is above the offsets in the module's other sections, which stay at 0. */
constexpr uint64_t TEXT_ADDRESS = UINT64_C(1) << 32;

int bm_module_view_init(struct bm_module_view *view, const struct bm_binary_profile *binary,
			struct bm_error *err)
{
	GElf_Shdr text;

	*view = (struct bm_module_view){ .binary = binary };
	if (binary->file->header.e_type != ET_REL || !bm_elf_find_section(binary->file, 0, ".text", &text))
		return 0;
	*view = (struct bm_module_view){
		&view->module,
		*binary,
		*binary->file,
		.text = { text.sh_offset, TEXT_ADDRESS + text.sh_addr, text.sh_size, text.sh_size, true },
	};
	view->file.text_address = TEXT_ADDRESS;
	view->file.segments.items = &view->text;
	view->file.segments.count = 1;
	if (view->file.debug) {
		view->debug = *view->file.debug;
		view->debug.text_address = TEXT_ADDRESS;
		view->file.debug = &view->debug;
	}
	view->module.file = &view->file;
	view->module.code_mappings = (bm_address_mappings){};
	bm_vec_each(mapping, &binary->code_mappings)
		if (!bm_vec_push(&view->module.code_mappings,
				 (struct bm_address_mapping){
					 mapping->location, mapping->address + TEXT_ADDRESS, mapping->size }))
			return bm_fail_memory(err);
	return 0;
}

void bm_module_view_free(struct bm_module_view *view)
{
	bm_vec_free(&view->module.code_mappings);
}
