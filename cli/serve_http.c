#include "cli/serve_http.h"

#include "cli/cli.h"
#include "cli/input_args.h"

#include <malloc.h>

#define TOKEN_VARIABLE "BRANCHMILL_TOKEN"
#define STORE_SOCKET "http.sock"
#define STORE_TOKEN "token"
#define LISTEN_NONE "none"

enum {
	OPTION_ALLOW_HOST = 0x200,
	OPTION_ROOT,
};

#define FIELD(member) BM_FIELD_KEY(struct bm_serve_http, member)

static const struct argp_option http_options[] = {
	{ "listen", FIELD(listen), "ADDRESS", 0,
	  "PORT (on loopback), HOST:PORT, [V6]:PORT, unix:PATH or " LISTEN_NONE " (default: " STORE_SOCKET
	  " in the store; with --drain, " LISTEN_NONE ")",
	  0 },
	{ "token-file", FIELD(token_file), "FILE", 0,
	  "File with the authentication token (default: $" TOKEN_VARIABLE
	  "; else, for a loopback port, a random one in STORE/" STORE_TOKEN ")",
	  0 },
	{ "allow-host", OPTION_ALLOW_HOST, "NAME", 0,
	  "Accept this Host header, besides localhost and IP addresses; may be repeated", 0 },
	{ "root", OPTION_ROOT, "DIR", 0, "Look for binaries under this directory first; may be repeated", 0 },
	{},
};

static bool is_http_disabled(const struct bm_serve_http *args)
{
	return args->listen && !strcmp(args->listen, LISTEN_NONE);
}

static void finalize_args(struct argp_state *state, struct bm_serve_http *args)
{
	const char *token = getenv(TOKEN_VARIABLE);
	struct bm_error err;
	int rc = bm_export_check_roots(&args->options.roots, &err);

	if (is_http_disabled(args))
		return;
	if (args->listen && bm_address_parse(args->listen, &args->address, &err))
		argp_error(state, "--listen: %s", err.message);
	if (!rc && args->token_file)
		rc = bm_auth_read_token(&args->auth, args->token_file, &err);
	else if (!rc && token && *token)
		rc = bm_auth_set_token(&args->auth, token, strlen(token), TOKEN_VARIABLE, &err);
	if (rc)
		exit(bm_cli_report_error(&err));
	if (args->listen && !bm_address_is_local(&args->address) && !*args->auth.token)
		argp_error(
			state,
			"--listen %s is not a loopback address, so it needs a token; use --token-file or $" TOKEN_VARIABLE,
			args->listen);
}

static error_t parse_option(int key, char *text, struct argp_state *state)
{
	struct bm_serve_http *args = state->input;

	switch (key) {
	case OPTION_ALLOW_HOST:
		if (!*text || strpbrk(text, ":/*, "))
			argp_error(state, "--allow-host takes one name without a port, not \"%s\"", text);
		if (!bm_vec_push(&args->auth.allowed_hosts, text))
			argp_failure(state, BM_EXIT_FAILED, ENOMEM, "--allow-host");
		return 0;
	case OPTION_ROOT:
		bm_cli_add_root(state, &args->options.roots, text);
		return 0;
	case ARGP_KEY_SUCCESS:
		finalize_args(state, args);
		return 0;
	default:
		return bm_cli_store_field(http_options, key, text, state);
	}
}

const struct argp bm_serve_http_parser = { .options = http_options, .parser = parse_option };

/* Any local user can connect to a loopback port, so every TCP listener requires a token. */
static int ensure_token(struct bm_serve_http *args, const char *store_directory, struct bm_error *err)
{
	char path[PATH_MAX];

	if (*args->address.path || *args->auth.token)
		return 0;
	snprintf(path, sizeof(path), "%s/" STORE_TOKEN, store_directory);

	int rc = bm_auth_ensure_token(&args->auth, path, err);

	if (!rc)
		bm_cli_log("requests need the token in %s", path);
	return rc;
}

void bm_serve_http_use_archives(struct bm_serve_http *args, const char *store_directory,
				const struct bm_push_args *push)
{
	args->archive_locations[0] = store_directory;
	args->archive_locations[1] = push->address;
	args->archive_options = (struct bm_archive_options){ push->s3, UINT64_MAX };
	args->options.roots.archives =
		bm_archives_make(args->archive_locations, push->address ? 2 : 1, &args->archive_options);
}

int bm_serve_http_start(struct bm_serve_http *args, const struct bm_server_options *options,
			struct bm_server *server, struct bm_error *err)
{
	if (is_http_disabled(args) || (!args->listen && options->is_draining))
		return 0;
	if (!args->listen)
		snprintf(args->address.path, PATH_MAX, "%s/" STORE_SOCKET, options->store.directory);
	args->options.store_directory = options->store.directory;
	args->options.thread_count = options->store.threads;
	args->options.status = bm_server_get_status(server);
	args->options.logger = options->store.logger;

	/* Use one arena: malloc_trim() cannot shrink per-thread arenas, which would retain export memory. */
	mallopt(M_ARENA_MAX, 1);

	int rc = ensure_token(args, options->store.directory, err);

	rc = rc ?: bm_http_open(&args->address, &args->auth, &args->options, &args->http, err);
	if (!rc)
		bm_cli_log("listening on %s", bm_http_get_url(args->http));
	/* Failure to open the default socket must not stop ingestion. */
	else if (!args->listen)
		bm_warn(&bm_cli_warning_logger, "%s; continuing without HTTP", err->message);
	return args->listen ? rc : 0;
}

void bm_serve_http_stop(struct bm_serve_http *args)
{
	args->archive_options.deadline = 0; /* A download must not delay the exit. */
	bm_http_close(args->http);
	bm_vec_free(&args->auth.allowed_hosts);
}
