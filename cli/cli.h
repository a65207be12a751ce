/* cli.h: the command entry points, and their shared logging, argument parsing and signal handling. */
#pragma once
#include "common/labels.h"

#include <argp.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

struct bm_error;
struct bm_profile;
struct bm_terminal;

constexpr int BM_EXIT_FAILED = 1;
constexpr int BM_EXIT_USAGE = 2;
constexpr int BM_DEFAULT_TOP = 10; /* Rows in each list of a report. */

/* The commands. Each receives its own argv and returns the exit status. */
int bm_run_record(int argc, char **argv);
int bm_run_collect(int argc, char **argv);
int bm_run_serve(int argc, char **argv);
int bm_run_convert(int argc, char **argv);
int bm_run_optimize(int argc, char **argv);
int bm_run_report(int argc, char **argv);
int bm_run_perf2bolt(int argc, char **argv);
int bm_run_create_gcov(int argc, char **argv);
int bm_run_diff(int argc, char **argv);
int bm_run_archive(int argc, char **argv);
int bm_run_doctor(int argc, char **argv);

/* Prints a message on stderr, with control characters escaped. Thread-safe. */
[[gnu::format(printf, 1, 2)]] void bm_cli_log(const char *format, ...);
/* Prints each message on stderr. */
extern const struct bm_logger bm_cli_note_logger;
/* Prints each message on stderr, after "warning: ". */
extern const struct bm_logger bm_cli_warning_logger;
/* Prints the message of err on stderr. Returns BM_EXIT_FAILED. */
int bm_cli_report_error(const struct bm_error *err);

/* Prints one line on stderr with the sample, drop and loss counts of profile. */
void bm_cli_print_summary(const struct bm_profile *profile);

/* Returns the width and color support of standard output, with out as the stream. */
struct bm_terminal bm_cli_get_terminal(FILE *out);

/* The bm_cli_parse_* functions exit with a usage error that names option if text is invalid. */

/* Returns text as a decimal integer from minimum to maximum. */
uint64_t bm_cli_parse_integer(struct argp_state *state, const char *option, const char *text,
			      uint64_t minimum, uint64_t maximum);
/* Returns text as a boolean; NULL means true. */
bool bm_cli_parse_bool(struct argp_state *state, const char *option, const char *text);
/* Returns text as a positive duration in seconds. */
uint64_t bm_cli_parse_duration(struct argp_state *state, const char *option, const char *text);
/* Returns text as a floating-point number from minimum to maximum. */
double bm_cli_parse_double(struct argp_state *state, const char *option, const char *text, double minimum,
			   double maximum);

/* A field key is an argp option key that holds one of these types and, below them, the offset of a field.
 * argp limits keys to 23 bits. */
enum bm_field_type {
	BM_FIELD_STRING = 1 << 19,
	BM_FIELD_BOOL = 1 << 20,
	BM_FIELD_LABEL = 1 << 21,
	BM_FIELD_DURATION = 1 << 22,
};

/* The key of a long option whose value is stored in member of the parser's input, which has this type. A bool
 * is set as by bm_cli_parse_bool(), and a label is validated. */
#define BM_FIELD_KEY(type, member)                                                                           \
	(offsetof(type, member) | _Generic(&((type *)nullptr)->member,                                       \
		 const char **: BM_FIELD_STRING,                                                             \
		 bool *: BM_FIELD_BOOL,                                                                      \
		 char (*)[BM_LABEL_SIZE]: BM_FIELD_LABEL))

/* The key of a long option whose value is stored in a uint64_t member, as by bm_cli_parse_duration(). */
#define BM_DURATION_KEY(type, member) (offsetof(type, member) | BM_FIELD_DURATION)

/* The default case of a parser. If key is the field key of one of options, stores text in that field of
 * state->input and returns 0; otherwise returns ARGP_ERR_UNKNOWN. */
error_t bm_cli_store_field(const struct argp_option *options, int key, const char *text,
			   struct argp_state *state);

/* Installs handlers that set the returned flag on SIGINT, SIGTERM and SIGHUP, unless SIGHUP is ignored, as
 * under nohup. A write to a closed pipe or beyond RLIMIT_FSIZE then fails without terminating the process. */
atomic_bool *bm_cli_catch_signals(void);
/* Returns the last signal that set the flag of bm_cli_catch_signals(), or 0. */
int bm_cli_get_stop_signal(void);
