#include "exporter/lookup/binary_finder.h"

#include "common/profile/binary_name.h"
#include "exporter/dwarf/sections.h"
#include "exporter/lookup/archive_search.h"
#include "exporter/lookup/sysroot_path.h"

#include <dirent.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/stat.h>
#include <zlib.h>

#define DEBUG_DIR "/usr/lib/debug"
#define ARCHIVE_REMEDY "add it to the store with `branchmill archive`"

/* A search ends at the first file with symbols or, if there is no build ID, at the first readable file. */
struct file_search {
	struct bm_binary_finder *finder;
	struct bm_build_id id;
	uint64_t code_id;     /* required of a binary, also if it serves as a debug file; or 0 */
	uint64_t layout_hash; /* required of a debug file, or 0 */
	uint32_t checksum;    /* CRC-32 from .gnu_debuglink; checked if there is no other ID */
	bool is_for_debug_file, is_for_supplement;
	struct bm_elf best;
	bool is_done;
	int rc; /* with err: the most specific reason why a candidate was rejected */
	struct bm_error err;
};

static bool has_required_sections(const struct bm_binary_finder *finder, const struct bm_elf *file)
{
	return finder->needs_dwarf ? bm_dwarf_is_present(file) : !bm_elf_is_stripped(file);
}

uint32_t bm_finder_compute_crc(const struct bm_elf *file)
{
	return (uint32_t)crc32_z(0, file->image.pos, file->image.remaining);
}

static int open_candidate(const struct file_search *search, const char *root, const char *path,
			  struct bm_elf *file, struct bm_error *err)
{
	char resolved[PATH_MAX];

	if (!bm_sysroot_resolve_path(root, path, resolved))
		return bm_fail_errno(err, "%s: cannot read under %s", path, root ?: "/");

	int rc = search->is_for_debug_file ? bm_elf_open_debug(file, resolved, err)
					   : bm_elf_open(file, resolved, err);

	if (rc)
		return rc;
	if (search->is_for_supplement && !file->build_id.size)
		bm_dwarf_get_supplement(file, &file->build_id);
	if (search->id.size ? !bm_build_id_equals(&search->id, &file->build_id)
			    : search->is_for_debug_file && !search->code_id &&
				      bm_finder_compute_crc(file) != search->checksum)
		return bm_fail(err, -ESTALE, "%s: the file is not the profiled build", resolved);
	if ((search->code_id && bm_code_id_conflicts(search->code_id, bm_elf_compute_code_id(file))) ||
	    (search->layout_hash &&
	     bm_code_id_conflicts(search->layout_hash, bm_code_id_hash_layout(file->elf))))
		return bm_fail(err, -ESTALE, "%s: the file's code ID differs from the profiled one",
			       resolved);
	return 0;
}

/* Takes ownership of file, which is a match unless rc is an error. */
static void add_result(struct file_search *search, int rc, struct bm_elf *file, const struct bm_error *err)
{
	if (rc &&
	    (!search->rc || rc == -ENOMEM || rc == -ENOTUNIQ || (search->rc == -ENOENT && rc == -ESTALE))) {
		search->rc = rc;
		search->err = *err;
	}
	search->is_done = rc ? rc == -ENOMEM
			     : !search->id.size || search->is_for_supplement ||
					  has_required_sections(search->finder, file);
	if (!rc && (search->is_done || !search->best.elf)) {
		bm_elf_close(&search->best);
		search->best = *file;
	} else {
		bm_elf_close(file);
	}
}

[[gnu::format(printf, 3, 4)]] static void try_candidate(struct file_search *search, const char *root,
							const char *format, ...)
{
	struct bm_elf file = {};
	struct bm_error err;
	char path[PATH_MAX];
	va_list arguments;

	va_start(arguments, format);

	int length = vsnprintf(path, sizeof(path), format, arguments);

	va_end(arguments);
	if (!search->is_done && length >= 0 && length < PATH_MAX)
		add_result(search, open_candidate(search, root, path, &file, &err), &file, &err);
}

static int open_archived_candidate(const void *search, const char *path, struct bm_elf *file,
				   struct bm_error *err)
{
	return open_candidate(search, nullptr, path, file, err);
}

static void search_archives(struct file_search *search, enum bm_archive_kind kind, uint64_t variant)
{
	const struct bm_binary_finder *finder = search->finder;
	/* A file without the required sections is fetched only if it would be the first match for a binary.
	 */
	bool needs_sections = search->best.elf || (search->is_for_debug_file && !search->is_for_supplement);
	const struct bm_archive_query query = { { kind, search->id, variant },
						.prefers_dwarf = finder->needs_dwarf,
						.needs_sections = needs_sections,
						.open_file = open_archived_candidate,
						.context = search,
						.logger = finder->debuginfod.logger };
	struct bm_elf file;
	struct bm_error err;
	int rc = search->is_done ? -ENOENT
				 : bm_archives_open_file(&finder->roots.archives, &query, &file, &err);

	if (rc != -ENOENT)
		add_result(search, rc, &file, &err);
}

/* Advances variant, initially zeroed, through id and the shorter IDs that older perf may have zero-padded to
 * id. Returns false after the last. */
static bool get_next_id_variant(const struct bm_build_id *id, struct bm_build_id *variant)
{
	static const uint8_t common_sizes[] = { 16, 8 };

	if (!variant->size) {
		*variant = *id;
		return id->size;
	}
	for (size_t i = 0; id->size == BM_BUILD_ID_MAX && i < BM_COUNT(common_sizes); i++) {
		if (common_sizes[i] < variant->size) {
			*variant = bm_build_id_make(id->bytes, common_sizes[i]);
			return bm_build_id_equals(variant, id);
		}
	}
	return false;
}

static void search_build_id_directory(struct file_search *search, const char *root, const char *directory,
				      const char *subpath)
{
	/* Distributions use the first two suffixes. perf uses the others and, before 4.8, the first. */
	static const char *const suffixes[] = { "", ".debug", "/elf", "/debug", "/vdso" };
	char hex[BM_BUILD_ID_TEXT_SIZE];

	for (struct bm_build_id variant = {}; get_next_id_variant(&search->id, &variant);) {
		bm_build_id_format(&variant, hex);
		for (size_t i = 0; i < BM_COUNT(suffixes); i++)
			try_candidate(search, root, "%s%s/.build-id/%.2s/%s%s", directory, subpath, hex,
				      hex + 2, suffixes[i]);
	}
}

static void search_build_id_directories(struct file_search *search)
{
	const char *cache = getenv("PERF_BUILDID_DIR"), *home = getenv("HOME");

	for (size_t i = 0; i < search->finder->roots.count; i++)
		search_build_id_directory(search, search->finder->roots.items[i], DEBUG_DIR, "");
	search_build_id_directory(search, nullptr, DEBUG_DIR, "");
	if (cache && *cache)
		search_build_id_directory(search, nullptr, cache, "");
	if (home && *home)
		search_build_id_directory(search, nullptr, home, "/.debug");
}

static void search_debuginfod(struct file_search *search)
{
	for (struct bm_build_id variant = {};
	     !search->is_done && get_next_id_variant(&search->id, &variant);) {
		char *path =
			bm_debuginfod_fetch(&search->finder->debuginfod, &variant, search->is_for_debug_file);

		if (path)
			try_candidate(search, nullptr, "%s", path);
		free(path);
	}
}

/* The recording may be of a kernel release other than the running one, so all installed kernels are tried. */
static void search_kernels(struct file_search *search, const char *root)
{
	static const struct {
		const char *directory, *prefix, *subpath;
	} locations[] = {
		{ ".", "vmlinux", "" },
		{ "/boot", "vmlinux", "" },
		{ DEBUG_DIR "/boot", "vmlinux", "" },
		{ DEBUG_DIR "/lib/modules", "", "/vmlinux" },
		{ "/lib/modules", "", "/build/vmlinux" },
		{ "/lib/modules", "", "/vmlinux" },
	};
	char directory[PATH_MAX];

	for (size_t i = 0; !search->is_done && i < BM_COUNT(locations); i++) {
		struct dirent **entries = nullptr;
		int count = bm_sysroot_resolve_path(root, locations[i].directory, directory)
				    ? scandir(directory, &entries, nullptr, alphasort)
				    : 0;

		for (int j = 0; j < count; j++) {
			const char *name = entries[j]->d_name;

			if (*name != '.' && bm_starts_with(name, locations[i].prefix))
				try_candidate(search, root, "%s/%s%s", locations[i].directory, name,
					      locations[i].subpath);
			free(entries[j]);
		}
		free((void *)entries);
	}
}

static void search_by_name(struct file_search *search, const char *root, const struct bm_binary *binary)
{
	const char *path = binary->path;
	int module_length = binary->kind == BM_BINARY_MODULE ? (int)bm_name_get_module_length(path) : 0;

	if (binary->kind == BM_BINARY_KERNEL && search->id.size)
		search_kernels(search, root);
	if (*path == '[')
		return;
	try_candidate(search, root, "%s", path);
	if (module_length) {
		try_candidate(search, root, "%.*s", module_length, path);
		try_candidate(search, root, DEBUG_DIR "%.*s", module_length, path);
	}
}

static int fail_not_found(const struct file_search *search, const struct bm_binary *binary,
			  bool has_tried_path, struct bm_error *err)
{
	char hex[BM_BUILD_ID_TEXT_SIZE];

	bm_build_id_format(&search->id, hex);
	if (search->rc == -ENOTUNIQ)
		return bm_fail(err, search->rc, "%s: %s", binary->path, search->err.message);
	if (!has_tried_path)
		return bm_fail(
			err, -ENOENT,
			"%s: no file was found for its build ID (%s); specify one with -b, or " ARCHIVE_REMEDY,
			binary->path, *hex ? hex : "unknown");
	return bm_fail(err, search->rc, "%s%s%s%s", search->err.message,
		       *hex ? ", and no other file has the build ID " : "", hex,
		       *hex || search->code_id ? "; specify the profiled build with -b, or " ARCHIVE_REMEDY
					       : "");
}

static int find_binary(struct bm_binary_finder *finder, const struct bm_binary *binary, bool prefers_archives,
		       struct bm_elf *file, struct bm_error *err)
{
	struct file_search search = { .finder = finder, .id = binary->build_id, .code_id = binary->code_id };

	if (prefers_archives) {
		search_archives(&search, BM_ARCHIVE_BINARY, search.code_id);
		search.is_done = search.rc || search.best.elf;
	}
	for (size_t i = 0; i < finder->roots.count; i++)
		search_by_name(&search, finder->roots.items[i], binary);
	search_by_name(&search, nullptr, binary);

	bool has_tried_path = search.rc && binary->kind != BM_BINARY_KERNEL;

	search_build_id_directories(&search);
	if (!prefers_archives)
		search_archives(&search, BM_ARCHIVE_BINARY, search.code_id);
	if (!search.best.elf)
		search_debuginfod(&search);
	if (search.rc == -ENOMEM)
		bm_elf_close(&search.best);
	*file = search.best;
	if (search.rc == -ENOMEM)
		return bm_fail_memory(err);
	return file->elf ? 0 : fail_not_found(&search, binary, has_tried_path, err);
}

int bm_finder_open_build(struct bm_binary_finder *finder, const struct bm_binary *binary, struct bm_elf *file,
			 struct bm_error *err)
{
	return find_binary(finder, binary, true, file, err);
}

int bm_finder_open_binary(struct bm_binary_finder *finder, const struct bm_binary *binary,
			  struct bm_elf *file, struct bm_error *err)
{
	int rc = find_binary(finder, binary, false, file, err)
			 ?: bm_finder_attach_debug_files(finder, file, err);

	if (rc)
		bm_elf_close(file);
	return rc == -ENOTUNIQ ? -ESTALE : rc;
}

/* Returns the canonical directory of file, stored in buffer and relative to *root, or NULL on failure. Sets
 * *root to the first of finder->roots that contains it, or NULL. */
static const char *get_real_directory(const struct bm_binary_finder *finder, const struct bm_elf *file,
				      char buffer[PATH_MAX], const char **root)
{
	char real_root[PATH_MAX];

	*root = nullptr;
	if (!realpath(file->path, buffer))
		return nullptr;
	*strrchr(buffer, '/') = 0;
	for (size_t i = 0; i < finder->roots.count; i++) {
		if (realpath(finder->roots.items[i], real_root) && bm_starts_with(buffer, real_root) &&
		    (!buffer[strlen(real_root)] || buffer[strlen(real_root)] == '/')) {
			*root = finder->roots.items[i];
			return buffer + strlen(real_root);
		}
	}
	return buffer;
}

static void search_debug_link(struct file_search *search, const struct bm_elf *file)
{
	GElf_Shdr header;
	Elf_Scn *section = bm_elf_find_section(file, 0, ".gnu_debuglink", &header);
	Elf_Data *data = section ? elf_getdata(section, nullptr) : nullptr;
	char directory[PATH_MAX];
	const char *root, *relative_directory = get_real_directory(search->finder, file, directory, &root);

	if (!data || !data->d_buf || !memchr(data->d_buf, 0, data->d_size) || strchr(data->d_buf, '/'))
		return;
	search->checksum = data->d_size > 4 ? bm_load32((const char *)data->d_buf + data->d_size - 4) : 0;
	if (!relative_directory)
		return;

	const char *name = data->d_buf;

	try_candidate(search, root, "%s/%s", relative_directory, name);
	try_candidate(search, root, "%s/.debug/%s", relative_directory, name);
	try_candidate(search, root, DEBUG_DIR "%s/%s", relative_directory, name);
}

/* Ends search. On a match, sets *found to a file that the caller owns. */
static int take_result(struct file_search *search, struct bm_elf **found, struct bm_error *err)
{
	if (search->is_done && search->rc != -ENOMEM && (*found = malloc(sizeof(**found)))) {
		**found = search->best;
		return 0;
	}
	bm_elf_close(&search->best);
	return search->is_done ? bm_fail_memory(err) : 0;
}

/* Returns the code ID of file, or 0 if finder has no archives, in which alone it is needed. */
static uint64_t compute_archive_variant(const struct bm_binary_finder *finder, const struct bm_elf *file)
{
	return finder->roots.archives.count ? bm_elf_compute_code_id(file) : 0;
}

static int attach_debug_file(struct bm_binary_finder *finder, struct bm_elf *file, struct bm_error *err)
{
	struct file_search search = { .finder = finder, .id = file->build_id, .is_for_debug_file = true };
	uint64_t layout_hash = bm_code_id_hash_layout(file->elf);

	/* All BOLT outputs of one binary have the same build ID, so the layout is compared too. */
	search.layout_hash = bm_elf_is_bolt_output(file) ? layout_hash : 0;
	search_debug_link(&search, file);
	search_build_id_directories(&search);
	search_archives(&search, BM_ARCHIVE_DEBUG, search.id.size ? layout_hash : search.checksum);
	/* An unstripped copy of the binary also serves as its debug file. */
	if (!search.is_done && (search.code_id = compute_archive_variant(finder, file)))
		search_archives(&search, BM_ARCHIVE_BINARY, search.code_id);
	search.code_id = 0;
	search_debuginfod(&search);
	return take_result(&search, &file->debug, err);
}

static int attach_supplement(struct bm_binary_finder *finder, struct bm_elf *file, struct bm_error *err)
{
	struct file_search search = { finder, .is_for_debug_file = true, .is_for_supplement = true };
	const struct bm_elf *dwarf_file = bm_dwarf_find_file(file);
	const char *path = dwarf_file ? bm_dwarf_get_supplement(dwarf_file, &search.id) : nullptr;
	char directory[PATH_MAX];

	if (!path)
		return 0;
	if (*path == '/') {
		for (size_t i = 0; i < finder->roots.count; i++)
			try_candidate(&search, finder->roots.items[i], "%s", path);
		try_candidate(&search, nullptr, "%s", path);
	} else {
		const char *root,
			*relative_directory = get_real_directory(finder, dwarf_file, directory, &root);

		if (relative_directory)
			try_candidate(&search, root, "%s/%s", relative_directory, path);
	}
	search_build_id_directories(&search);
	search_archives(&search, BM_ARCHIVE_DEBUG, 0);
	search_debuginfod(&search);
	return take_result(&search, &file->supplement, err);
}

bool bm_finder_is_unlinked(const struct bm_elf *file)
{
	struct stat status;

	return !fstat(file->fd, &status) && !status.st_nlink;
}

/* The DWARF reader verifies the ID of each unit, so a package needs no check here. */
static int open_package(const void *, const char *path, struct bm_elf *file, struct bm_error *err)
{
	return bm_elf_open_debug(file, path, err);
}

static int attach_package(struct bm_binary_finder *finder, struct bm_elf *file, struct bm_error *err)
{
	char path[PATH_MAX];

	if (!bm_dwarf_find_file(file) || bm_dwarf_find_package(file, path))
		return 0;

	const struct bm_archive_query query = {
		{ BM_ARCHIVE_PACKAGE, file->build_id, compute_archive_variant(finder, file) },
		.open_file = open_package,
		.logger = finder->debuginfod.logger,
	};
	struct file_search search = {};

	search.rc = bm_archives_open_file(&finder->roots.archives, &query, &search.best, err);
	search.is_done = search.rc != -ENOENT;
	return take_result(&search, &file->package, err);
}

int bm_finder_attach_debug_files(struct bm_binary_finder *finder, struct bm_elf *file, struct bm_error *err)
{
	int rc = has_required_sections(finder, file) ? 0 : attach_debug_file(finder, file, err);

	if (rc || !finder->needs_dwarf)
		return rc;
	return attach_supplement(finder, file, err) ?: attach_package(finder, file, err);
}
