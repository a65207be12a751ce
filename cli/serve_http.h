/* serve_http.h: the HTTP options of serve, and starting and stopping the HTTP server. */
#pragma once
#include "aggregator/archive/reader.h"
#include "cli/s3_args.h"
#include "server/http/http_server.h"
#include "server/server.h"

#include <argp.h>

/* Must be zeroed before parsing, and must not move after bm_serve_http_start(). */
struct bm_serve_http {
	const char *listen, *token_file;
	struct bm_listen_address address;
	struct bm_auth auth;
	struct bm_http_options options;
	const char *archive_locations[2];
	struct bm_archive_options archive_options;
	struct bm_http_server *http;
};

extern const struct argp bm_serve_http_parser; /* Its input is a struct bm_serve_http. */

/* Makes requests search the archives of store_directory and of the bucket of push, if there is one. Call it
 * before bm_serve_http_start(). */
void bm_serve_http_use_archives(struct bm_serve_http *args, const char *store_directory,
				const struct bm_push_args *push);

/* Starts the HTTP server unless args disables it, and prints its address. Returns 0 or -errno. Without
 * --listen, a failure is only a warning. */
[[nodiscard]] int bm_serve_http_start(struct bm_serve_http *args, const struct bm_server_options *options,
				      struct bm_server *server, struct bm_error *err);
/* Stops the HTTP server if it runs, and frees the parsed arguments. Call it before bm_server_close(). */
void bm_serve_http_stop(struct bm_serve_http *args);
