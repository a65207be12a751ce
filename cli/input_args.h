/* input_args.h: the options that select the inputs, the samples and the binary. */
#pragma once
#include "aggregator/aggregate.h"
#include "aggregator/archive/reader.h"
#include "exporter/export.h"

#include <argp.h>

/* The input of the child parser. */
struct bm_input_args {
	char **paths;
	size_t count;
	struct bm_aggregate_options aggregate;
	struct bm_export_options export;
	struct bm_archive_options archive_options;
};

/* The child parser for these options; its input is a struct bm_input_args. */
extern const struct argp_child bm_input_args_children[];
/* The same with --target, which sets export.binary_path and export.is_target. */
extern const struct argp_child bm_mapping_args_children[];

/* Appends directory, the value of --root, to roots. Exits with a usage error if roots is full. */
void bm_cli_add_root(struct argp_state *state, struct bm_roots *roots, const char *directory);

/* Makes args->export search the archives of the inputs. args must outlive every copy of args->export. */
void bm_input_args_use_archives(struct bm_input_args *args);

/* Aggregates the inputs of args into *profile, which the caller frees. Returns 0 or -errno. Call it once: it
 * frees the PID list of args. It also calls bm_input_args_use_archives(), unless the caller has. */
[[nodiscard]] int bm_input_args_read(struct bm_input_args *args, struct bm_profile **profile,
				     struct bm_error *err);
