/* optimizer.h: runs llvm-bolt on a binary and its fdata, checks the result and replaces the output.
 * BOLT receives every file as an inherited descriptor. Thus it cannot mistake a name for an option, the
 * command line that it embeds in the output is reproducible, and no temporary file needs a name. */
#pragma once
#include "exporter/elf/elf_file.h"
#include "exporter/optimize/bolt_finder.h"
#include "exporter/optimize/bolt_log.h"

struct bm_optimizer_options {
	const char *binary_path, *output_path;
	const char *bolt_name;			/* NULL: search PATH */
	const char *const *bolt_options;	/* the user's; NULL-terminated */
	const struct bm_logger *logger;		/* for warnings */
	const struct bm_logger *verbose_logger; /* for BOLT's command line and messages; may be NULL */
};

struct bm_optimizer {
	const struct bm_optimizer_options *options;
	struct bm_elf input;
	struct bm_bolt_program bolt;
	/* The results of bm_optimizer_run(). */
	struct bm_bolt_log log;
	struct bm_build_id output_id;
};

/* Checks the binary and the output path, and finds llvm-bolt. options must outlive optimizer; the caller
 * calls bm_optimizer_close(). On failure returns -errno and leaves optimizer zeroed. */
[[nodiscard]] int bm_optimizer_open(struct bm_optimizer *optimizer,
				    const struct bm_optimizer_options *options, struct bm_error *err);
/* Optimizes the binary with the fdata in the file profile_fd. Returns 0, or -errno with the output path
 * unchanged (-EINTR: *stop_requested was set; -ENODATA: BOLT did not use the profile). */
[[nodiscard]] int bm_optimizer_run(struct bm_optimizer *optimizer, int profile_fd,
				   const atomic_bool *stop_requested, struct bm_error *err);
/* Frees and zeroes optimizer. Accepts a zeroed one. */
void bm_optimizer_close(struct bm_optimizer *optimizer);
