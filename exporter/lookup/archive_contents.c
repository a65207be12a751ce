#include "exporter/lookup/archive_contents.h"

#include "exporter/dwarf/sections.h"

#include <stdio.h>
#include <unistd.h>

#define PACKAGE_SUFFIX ".dwp"

struct file_visitor {
	bm_archive_file_fn *visit;
	void *context;
	const struct bm_logger *logger;
};

static int visit_file(const struct file_visitor *visitor, const struct bm_elf *file,
		      struct bm_archive_key key, struct bm_error *err)
{
	struct bm_archive_entry entry = { key, .has_symbols = !bm_elf_is_stripped(file),
					  .has_dwarf = key.kind == BM_ARCHIVE_PACKAGE ||
						       bm_dwarf_is_present(file) };

	snprintf(entry.name, sizeof(entry.name), "%s", basename(file->path));
	return visitor->visit(visitor->context, file, &entry, err);
}

static bool is_package(const struct bm_elf *file)
{
	return bm_elf_has_section(file, ".debug_cu_index");
}

/* Returns whether file has machine code. A debug file has only the headers of its code. */
static bool has_code(const struct bm_elf *file)
{
	GElf_Shdr header;

	for (Elf_Scn *section = nullptr; (section = elf_nextscn(file->elf, section));)
		if (gelf_getshdr(section, &header) && header.sh_flags & SHF_EXECINSTR && header.sh_size)
			return header.sh_type != SHT_NOBITS;
	bm_vec_each(segment, &file->segments)
		if (segment->is_code && segment->file_size)
			return true;
	return false;
}

static struct bm_archive_key make_debug_key(const struct bm_elf *file)
{
	struct bm_archive_key key = { BM_ARCHIVE_DEBUG, .build_id = file->build_id };
	struct bm_build_id supplement_id;
	const char *supplement_path = bm_dwarf_get_supplement(file, &supplement_id);

	if (!key.build_id.size && supplement_path && !*supplement_path)
		key.build_id = supplement_id;
	key.variant = key.build_id.size ? bm_code_id_hash_layout(file->elf) : bm_finder_compute_crc(file);
	return key;
}

/* Visits the .dwp package next to file or its debug file, if there is one. */
static int visit_package(const struct file_visitor *visitor, const struct bm_elf *file, uint64_t code_id,
			 struct bm_error *err)
{
	struct bm_elf package = {};
	char path[PATH_MAX];

	if (!bm_dwarf_find_package(file, path))
		return 0;
	if (!file->build_id.size && !code_id)
		return bm_fail(err, -EINVAL, "%s: %s has no build ID; name its binary instead", path,
			       file->path);

	int rc = bm_elf_open_debug(&package, path, err);

	if (!rc && !is_package(&package))
		rc = bm_fail(err, -ENOEXEC, "%s: not a DWARF package: it has no .debug_cu_index section",
			     path);
	rc = rc
		     ?: visit_file(visitor, &package,
				   (struct bm_archive_key){ BM_ARCHIVE_PACKAGE, file->build_id, code_id },
				   err);
	bm_elf_close(&package);
	return rc;
}

static void warn_if_incomplete(const struct bm_logger *logger, const struct bm_elf *file)
{
	const struct bm_elf *dwarf_file = bm_dwarf_find_file(file);
	struct bm_build_id id;
	const char *supplement_path = dwarf_file ? bm_dwarf_get_supplement(dwarf_file, &id) : nullptr;

	if (supplement_path && *supplement_path && !file->supplement)
		bm_warn(logger, "%s: its supplementary debug file %s was not found; archive that file too",
			file->path, supplement_path);
	if (has_code(file) && bm_elf_is_stripped(file) && !file->debug)
		bm_warn(logger,
			"%s has no symbols, and no debug file was found for it; archive its debug file or an unstripped copy too",
			file->path);
}

/* Visits file, which is not a package, and its debug files. */
static int visit_with_debug_files(const struct file_visitor *visitor, struct bm_binary_finder *finder,
				  struct bm_elf *file, struct bm_error *err)
{
	bool is_binary = has_code(file);
	uint64_t code_id = is_binary ? bm_elf_compute_code_id(file) : 0;

	if (is_binary && !code_id && !file->build_id.size)
		return bm_fail(err, -ENOEXEC,
			       "%s: it has neither a build ID nor a code ID; link it with -Wl,--build-id",
			       file->path);
	if (!is_binary && bm_elf_is_stripped(file) && !bm_elf_has_section(file, ".debug_str") &&
	    !bm_dwarf_is_present(file))
		return bm_fail(err, -ENOEXEC, "%s: it has no code, symbols or debug information", file->path);

	int rc = is_binary || bm_dwarf_is_present(file) ? bm_finder_attach_debug_files(finder, file, err) : 0;

	/* A debug file can have symbols but no debug information. */
	finder->needs_dwarf = false;
	if (!rc && is_binary && !bm_dwarf_find_file(file))
		rc = bm_finder_attach_debug_files(finder, file, err);
	if (!rc)
		warn_if_incomplete(visitor->logger, file);
	rc = rc ?: visit_package(visitor, file, code_id, err);
	if (!rc && file->supplement)
		rc = visit_file(visitor, file->supplement, make_debug_key(file->supplement), err);
	if (!rc && file->debug)
		rc = visit_file(visitor, file->debug, make_debug_key(file->debug), err);
	if (rc)
		return rc;
	return visit_file(visitor, file,
			  is_binary ? (struct bm_archive_key){ BM_ARCHIVE_BINARY, file->build_id, code_id }
				    : make_debug_key(file),
			  err);
}

/* Replaces file, a package, with the file that it belongs to, because a package has no ID of its own. */
static int open_package_owner(struct bm_elf *file, const char *path, struct bm_error *err)
{
	char owner_path[PATH_MAX] = "";

	bm_elf_close(file);
	if (bm_ends_with(path, PACKAGE_SUFFIX))
		snprintf(owner_path, sizeof(owner_path), "%.*s", (int)(strlen(path) - strlen(PACKAGE_SUFFIX)),
			 path);
	if (access(owner_path, F_OK))
		return bm_fail(
			err, -ENOENT,
			"%s: a DWARF package has no build ID; it must be next to its binary, as BINARY.dwp",
			path);
	return bm_elf_open_debug(file, owner_path, err);
}

int bm_archive_visit_files(const char *path, const struct bm_roots *roots, const struct bm_logger *logger,
			   bm_archive_file_fn *visit, void *context, struct bm_error *err)
{
	struct bm_binary_finder finder = { *roots, .needs_dwarf = true, .debuginfod.logger = logger };
	struct bm_elf file;
	int rc = bm_elf_open_debug(&file, path, err);

	if (!rc && is_package(&file))
		rc = open_package_owner(&file, path, err);
	rc = rc
		     ?: visit_with_debug_files(&(struct file_visitor){ visit, context, logger }, &finder,
					       &file, err);
	bm_debuginfod_free(&finder.debuginfod);
	bm_elf_close(&file);
	return rc;
}
