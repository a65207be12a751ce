#include "exporter/optimize/optimizer.h"

#include "common/atomic_file.h"
#include "common/error.h"
#include "common/string_builder.h"
#include "common/util.h"
#include "exporter/dwarf/sections.h"
#include "exporter/elf/bat.h"
#include "exporter/optimize/bolt_options.h"
#include "exporter/optimize/input_check.h"
#include "exporter/optimize/label_references.h"
#include "exporter/optimize/output_identity.h"

#include <inttypes.h>
#include <sys/stat.h>
#include <unistd.h>

/* The percentage of the counts that BOLT may discard before a warning, and before an error. */
constexpr double STALE_PERCENT_WARNING = 5;
constexpr double STALE_PERCENT_MAX = 50;
constexpr int BUILD_ID_SIZE_MIN = 8; /* Shorter hashes can collide. */

static int check_output_path(const char *path, struct bm_error *err)
{
	struct bm_atomic_file output;
	struct stat status;

	if (!strcmp(path, "-") || (!stat(path, &status) && !S_ISREG(status.st_mode)))
		return bm_fail(err, -EINVAL, "%s: the output must be a regular file", path);

	int rc = bm_atomic_file_open(&output, path, err);

	bm_atomic_file_discard(&output);
	return rc;
}

int bm_optimizer_open(struct bm_optimizer *optimizer, const struct bm_optimizer_options *options,
		      struct bm_error *err)
{
	*optimizer = (struct bm_optimizer){ .options = options, .log.echo_logger = options->verbose_logger };

	int rc = bm_elf_open(&optimizer->input, options->binary_path, err);

	rc = rc
		     ?: bm_bolt_check_input(&optimizer->input, !bm_bolt_discards_dwarf(options->bolt_options),
					    err);
	rc = rc ?: check_output_path(options->output_path, err);
	rc = rc ?: bm_bolt_find_program(&optimizer->bolt, options->bolt_name, err);
	if (rc)
		bm_optimizer_close(optimizer);
	return rc;
}

static void log_command_line(const struct bm_logger *logger, const char *const *argv)
{
	struct bm_string_builder line = {};

	for (; logger && *argv; argv++)
		bm_string_append(&line, " %s", *argv);
	bm_warn(logger, "running%s", bm_string_get(&line));
	bm_string_free(&line);
}

/* Owns the strings that its arguments point to, apart from the user's options and literals. */
struct bolt_command {
	bm_argument_vec arguments; /* NULL-terminated */
	struct bm_string_builder skip_option;
	char package_option[PATH_MAX + sizeof("-dwp=.dwp")];
};

static int build_command(const struct bm_optimizer *optimizer, struct bolt_command *command,
			 struct bm_error *err)
{
	static_assert(BM_SUBPROCESS_FIRST_FD == 3);
	const struct bm_optimizer_options *options = optimizer->options;
	const char *const file_arguments[] = { optimizer->bolt.path, "/proc/self/fd/3",
					       "-data=/proc/self/fd/4", "-o=/proc/self/fd/5" };
	bm_argument_vec *arguments = &command->arguments;
	int rc = bm_bolt_make_skip_option(&optimizer->input, options->logger, &command->skip_option, err);

	if (rc)
		return rc;
	/* BOLT would derive the name of a DWARF package from the name of the descriptor. */
	snprintf(command->package_option, sizeof(command->package_option), "-dwp=%s.dwp",
		 options->binary_path);

	bool has_package = !access(command->package_option + strlen("-dwp="), R_OK);
	bool ok = bm_vec_append(arguments, file_arguments, BM_COUNT(file_arguments)) &&
		  (!has_package || bm_vec_push(arguments, command->package_option)) &&
		  (!command->skip_option.length || bm_vec_push(arguments, command->skip_option.text)) &&
		  bm_bolt_append_options(arguments, optimizer->bolt.version,
					 bm_dwarf_is_present(&optimizer->input), options->bolt_options) &&
		  bm_vec_push(arguments, nullptr);

	return ok ? 0 : bm_fail_memory(err);
}

static int run_bolt(struct bm_optimizer *optimizer, int profile_fd, int output_fd,
		    const atomic_bool *stop_requested, struct bm_error *err)
{
	struct bolt_command command = {};
	int rc = build_command(optimizer, &command, err);
	const struct bm_subprocess process = {
		.argv = command.arguments.items,
		.fds = { optimizer->input.fd, profile_fd, output_fd },
		.fd_count = 3,
		.output_logger = &(struct bm_logger){ bm_bolt_log_add_line, &optimizer->log },
		.stop_requested = stop_requested,
	};

	if (!rc) {
		log_command_line(optimizer->options->verbose_logger, process.argv);
		rc = bm_subprocess_run(&process, err);
	}
	bm_vec_free(&command.arguments);
	bm_string_free(&command.skip_option);
	return rc;
}

/* BOLT exits with status 0 even if the profile matches no function. */
static int check_profile_use(const struct bm_optimizer *optimizer, struct bm_error *err)
{
	const struct bm_bolt_log *log = &optimizer->log;
	double stale_percent = 100.0 * (double)log->stale_sample_count / (double)MAX(log->sample_count, 1);

	if (log->profiled_count <= log->stale_count)
		return bm_fail(err, -ENODATA, "%s applied the profile to no function", optimizer->bolt.path);
	if (stale_percent <= STALE_PERCENT_WARNING)
		return 0;
	bm_error_set(
		err,
		"%s discarded %.1f%% of the counts, because they do not match its control-flow graphs of %" PRIu64
		" functions",
		optimizer->bolt.path, stale_percent, log->stale_count);
	if (stale_percent > STALE_PERCENT_MAX)
		return -ENODATA;
	bm_warn(optimizer->options->logger, "%s", err->message);
	return 0;
}

static void warn_if_untranslatable(const struct bm_optimizer *optimizer, const struct bm_elf *output)
{
	const struct bm_optimizer_options *options = optimizer->options;
	struct bm_bat bat = {};
	struct bm_error ignored;

	if (optimizer->bolt.version < BM_BOLT_VERSION_BAT || bm_bat_read(&bat, output, &ignored))
		bm_warn(options->logger,
			"%s has no readable address translation note, so its profiles cannot optimize the next build; use BOLT 19 to 22 with -enable-bat",
			options->output_path);
	bm_bat_free(&bat);
}

static void warn_about_metadata(const struct bm_optimizer *optimizer, mode_t input_mode)
{
	const struct bm_optimizer_options *options = optimizer->options;
	const struct bm_logger *logger = options->logger;

	if (optimizer->output_id.size < BUILD_ID_SIZE_MIN)
		bm_warn(logger,
			"%s has no build ID of at least %d bytes, so debuggers and archives cannot identify %s; link it with -Wl,--build-id",
			options->binary_path, BUILD_ID_SIZE_MIN, options->output_path);
	if (bm_elf_has_section(&optimizer->input, ".gnu_debuglink") &&
	    !bm_dwarf_is_present(&optimizer->input))
		bm_warn(logger,
			"%s has no debug information, because BOLT cannot update the separate debug file of %s; optimize the binary before splitting off that file",
			options->output_path, options->binary_path);
	if (input_mode & (S_ISUID | S_ISGID))
		bm_warn(logger, "%s does not inherit the set-user-ID and set-group-ID bits of %s",
			options->output_path, options->binary_path);
}

/* Checks the file fd that BOLT wrote, and sets its identity and mode. */
static int finish_output(struct bm_optimizer *optimizer, int fd, struct bm_error *err)
{
	struct bm_elf output;
	struct stat input_status;
	int rc = bm_elf_open(&output, bm_get_fd_path(fd).text, err);

	if (rc == -ENOEXEC || (!rc && !bm_elf_is_bolt_output(&output)))
		rc = bm_fail(err, -ENOEXEC, "%s wrote no optimized binary", optimizer->bolt.path);
	if (!rc && (!bm_output_assign_identity(&output, fd, &optimizer->output_id) ||
		    fstat(optimizer->input.fd, &input_status) ||
		    fchmod(fd, input_status.st_mode & ACCESSPERMS) || fsync(fd)))
		rc = bm_fail_errno(err, "%s: cannot write", optimizer->options->output_path);
	if (!rc) {
		warn_if_untranslatable(optimizer, &output);
		warn_about_metadata(optimizer, input_status.st_mode);
	}
	bm_elf_close(&output);
	return rc;
}

int bm_optimizer_run(struct bm_optimizer *optimizer, int profile_fd, const atomic_bool *stop_requested,
		     struct bm_error *err)
{
	const struct bm_optimizer_options *options = optimizer->options;
	struct bm_atomic_file output;
	int rc = bm_atomic_file_open_private(&output, options->output_path, err);

	if (rc)
		return rc;

	int fd = fileno(output.stream);

	/* BOLT reopens the file, which has inherited the mode of a possibly read-only output. */
	if (fchmod(fd, S_IRUSR | S_IWUSR))
		rc = bm_fail_errno(err, "%s: cannot write", options->output_path);
	rc = rc ?: run_bolt(optimizer, profile_fd, fd, stop_requested, err);
	rc = rc ?: check_profile_use(optimizer, err);
	rc = rc ?: finish_output(optimizer, fd, err);
	if (atomic_load(stop_requested))
		rc = bm_fail(err, -EINTR, "interrupted");
	rc = rc ?: bm_atomic_file_commit(&output, err);
	bm_atomic_file_discard(&output);
	if (rc)
		bm_error_set(err, "cannot optimize %s: %s", options->binary_path, err->message);
	if (rc && rc != -EINTR && !options->verbose_logger)
		bm_bolt_log_append_diagnostics(&optimizer->log, err);
	return rc;
}

void bm_optimizer_close(struct bm_optimizer *optimizer)
{
	bm_elf_close(&optimizer->input);
	*optimizer = (struct bm_optimizer){};
}
